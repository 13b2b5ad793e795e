// The one translation unit. Nothing in it allocates: Python owns every buffer and gives its size.
// Token ids are only compared, hashed and copied, except in `shape_of`, which checks its bounds.

#include "allocation.h"
#include "drawing.h"
#include "estimation.h"
#include "expansion.h"
#include "ranking.h"
#include "top_tokens.h"
