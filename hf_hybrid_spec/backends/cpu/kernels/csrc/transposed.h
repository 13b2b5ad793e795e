// out = x @ weights in float32, for weights that a checkpoint has as [columns, rows], as gpt-oss's
// experts are. Each sum runs over the columns in order, so it is the same in any batch.
#pragma once
#include "matrix.h"

enum { DEPTH = REGISTERS / 4, BREADTH = 2 };  // a tile's columns, and its vectors of rows

// Adds a tile of weights, which is cut short by `rows` and `depth`, to all tokens' sums.
INLINE void add_tile(const Matrix *matrix, i64 row, i64 column, i64 rows, i64 depth, Input x,
                     float *out) {
    const weight *weights = (const weight *)matrix->data + column * matrix->rows + row;
    vec tile[DEPTH][BREADTH];
    UNROLL for (int c = 0; c < DEPTH; c++)
        UNROLL for (int v = 0; v < BREADTH; v++) {
            const weight *own = weights + c * matrix->rows + v * LANES;
            if (v * LANES * sizeof(weight) % 64 == 0)
                __builtin_prefetch(own + DEPTH * matrix->rows, 0, 2);
            tile[c][v] = c < depth ? load_weights(own, rows - v * LANES) : 0;
        }
    for (i64 t = 0; t < x.tokens; t++) {
        const float *inputs = x.floats + t * x.columns + column;
        UNROLL for (int v = 0; v < BREADTH; v++) {
            float *to = out + t * matrix->rows + row + v * LANES;
            vec sum = column ? load(to, rows - v * LANES) : 0;
            UNROLL for (int c = 0; c < DEPTH; c++)
                if (c < depth) sum += inputs[c] * tile[c][v];
            store(to, sum, rows - v * LANES);
        }
    }
}

// These rows of out [tokens, rows]. The input is [tokens, columns], as it comes.
static void multiply_transposed(const Matrix *matrix, Rows rows, Input x, float *out) {
    for (i64 column = 0; column < x.columns; column += DEPTH)
        for (i64 row = rows.first; row < rows.last; row += BREADTH * LANES) {
            const i64 left = rows.last - row, depth = x.columns - column;
            if (left >= BREADTH * LANES && depth >= DEPTH)
                add_tile(matrix, row, column, BREADTH * LANES, DEPTH, x, out);
            else add_tile(matrix, row, column, left, depth, x, out);
        }
}
