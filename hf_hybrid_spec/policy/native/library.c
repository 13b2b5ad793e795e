// The one translation unit. Nothing in it allocates: Python owns every buffer and gives its size.
// Token ids are only compared, hashed and copied, except in `shape_of`, which checks its bounds.

#include "allocation.h"
#include "estimation.h"
#include "expansion.h"
#include "ranking.h"
#include "top_tokens.h"

#ifdef _WIN32  // a DLL needs the entry point that the C library would have given it
int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
#endif
