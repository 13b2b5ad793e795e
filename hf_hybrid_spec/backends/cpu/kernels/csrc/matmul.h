// out = x @ matrix.T + bias, for any type of matrix, shared out among the threads by rows.
#pragma once
#include "floats.h"
#include "int4.h"
#include "threads.h"
#include "transposed.h"
#include "widened.h"

// For threads to claim blocks of rows, each must get so many, and the rows must be so long.
enum { MIN_BLOCKS = 4, MIN_CLAIMED_COLUMNS = 128 };
enum { CLAIMS_PER_THREAD = 8 };

static void pack(const Matrix *matrix, Input x, i64 token, const float *from) {
    if (matrix->type == INT4) pack_int4(matrix, x, token, from);
    else if (matrix->type == TRANSPOSED) copy(x.floats + token * x.columns, from, x.columns);
    else if (matrix->type == FLOATS) pack_floats(x, token, from, WEIGHT_PRECISION == BRAIN_HALF);
    else pack_floats(x, token, from, matrix->type == BNB_4BIT);
}

INLINE const void *row_of(const Matrix *matrix, i64 row) {
    if (matrix->type == INT4) return group_of(matrix, row);
    if (matrix->type >= SINGLES) return bytes_of_row(matrix->type, matrix, row);
    return float_row(matrix, row);
}

// Rows are shared out in multiples of a tile's height, and claimed in multiples of a block's.
INLINE i64 tile_rows(const Matrix *matrix) {
    return matrix->type == INT4 ? LANES : height_of(matrix->type);
}

INLINE i64 block_rows(const Matrix *matrix) { return max(BLOCK_ROWS, tile_rows(matrix)); }

// These rows of out [tokens, rows]. It ends by prefetching `following`.
static void multiply_rows(const Matrix *matrix, Rows rows, Input x, float *out,
                          const void *following) {
    if (matrix->type == INT4) multiply_int4(matrix, rows, x, out, following);
    else if (matrix->type == TRANSPOSED) multiply_transposed(matrix, rows, x, out);
    else if (matrix->type >= SINGLES) multiply_widened(matrix, rows, x, out, following);
    else multiply_floats(matrix, rows, x, out, following);
    for (i64 t = 0; matrix->bias && t < x.tokens; t++)
        for (i64 row = rows.first; row < rows.last; row += LANES) {
            float *to = out + t * matrix->rows + row;
            i64 left = rows.last - row;
            store(to, load(to, left) + load_weights(matrix->bias + row, left), left);
        }
}

// Cores differ in speed, so each thread gets a fixed share of only the first rows, and the threads
// claim the rest a block at a time. That needs enough blocks.
INLINE i64 fixed_rows(Thread thread, const Matrix *matrix) {
    const i64 blocks = matrix->rows / (block_rows(matrix) * thread.count);
    if (thread.count == 1 || blocks < MIN_BLOCKS || matrix->columns < MIN_CLAIMED_COLUMNS)
        return matrix->rows;
    return blocks / 2 * block_rows(matrix) * thread.count;
}

INLINE Rows share_of(Thread thread, const Matrix *matrix) {
    const i64 rows = fixed_rows(thread, matrix);
    const i64 height = tile_rows(matrix), tiles = ceil_div(rows, height);
    return (Rows){min(tiles * thread.index / thread.count * height, rows),
                  min(tiles * (thread.index + 1) / thread.count * height, rows)};
}

// In a prefill the threads claim all the rows, so that the slowest core does not set the pace. Each
// claim reads the inputs from beyond L2 again, so it has as many rows as leaves enough claims.
static void wide_matmul(Thread thread, const Matrix *matrix, Input x, float *out, Counter *claims) {
    const i64 block = block_rows(matrix);
    const i64 size = block * max(1, matrix->rows / (block * thread.count * CLAIMS_PER_THREAD));
    for (i64 first; (first = size * claim(claims)) < matrix->rows;) {
        const Rows rows = {first, min(first + size, matrix->rows)};
        multiply_rows(matrix, rows, x, out, row_of(matrix, first));
    }
}

// This thread's part of out [tokens, rows]. It starts to prefetch its part of `next`.
// `blocks` is shared by the threads, and zero at the start.
static void matmul(Thread thread, const Matrix *matrix, Input x, float *out, const Matrix *next,
                   Counter *blocks) {
    if (thread.count > 1 && x.tokens * x.columns > MAX_PANEL_FLOATS)
        return wide_matmul(thread, matrix, x, out, blocks);
    const i64 fixed = fixed_rows(thread, matrix);
    const void *after = row_of(next, share_of(thread, next).first);
    for (Rows rows = share_of(thread, matrix); rows.first < matrix->rows;) {
        // Claiming a block ahead tells what to prefetch.
        i64 coming = fixed + block_rows(matrix) * claim(blocks);
        multiply_rows(matrix, rows, x, out, coming < matrix->rows ? row_of(matrix, coming) : after);
        rows = (Rows){coming, min(coming + block_rows(matrix), matrix->rows)};
    }
}
