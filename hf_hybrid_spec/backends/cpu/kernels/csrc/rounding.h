// Rounding a checkpoint's matrix to the blocks of int4.h.
//
// Columns that meet large activations matter most. As in AWQ (Lin et al., 2023), each column is
// stretched before it is rounded, and its input is shrunk to match.
#pragma once
#include "floats.h"
#include "int4.h"
#include "threads.h"

typedef struct {
    const Matrix *from;
    Matrix to;
    const float *stretch;  // [columns rounded up to a step]
    Counter claims;
} Rounding;

enum { CLAIMED_GROUPS = 16 };  // at a time, so that a thread mostly prefetches for itself

// Swaps the lanes and the vectors of a square, by dealing out even and odd lanes again and again.
INLINE void transpose(vec square[LANES]) {
    UNROLL for (int dealt = 1; dealt < LANES; dealt *= 2) {
        vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            const vec low = square[2 * i], high = square[2 * i + 1];
            next[i].lo = low.even, next[i].hi = high.even;
            next[LANES / 2 + i].lo = low.odd, next[LANES / 2 + i].hi = high.odd;
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }
INLINE vec clamp(vec x, float least, float most) { return smaller(larger(x, least), most); }

// The nearest grid that a block can state, to the one that starts at `lowest` and has this scale.
INLINE uvec grid_of(vec scale, vec lowest) {
    const uvec bits = as_bits(clamp(scale, 0x1p-24f, 0x1p7f)) - LEAST_SCALE_BITS + (1 << 17);
    const uvec grid = bits >> 12 & 0xffc0;
    const vec quarters = (7.5f * (scale_of(grid) - scale) - lowest) / scale_of(grid) * 4;
    return grid | (as_bits(clamp(quarters, 0, 63) + ROUNDER) & 63);
}

// A grid that is nearer to the weights, by least squares over the nibbles that they have on `grid`.
INLINE uvec refit(uvec grid, const vec weights[STEP], const float *stretch) {
    const vec inverse = 1 / scale_of(grid), zero = zero_of(grid);
    vec n = 0, nn = 0, w = 0, nw = 0;
    float total = 1e-30f;
    for (int c = 0; c < STEP; c++) {
        const float importance = stretch[c] * stretch[c];  // the mean square of the shrunk input
        const vec nibble = nearest_integer(clamp(weights[c] * inverse + zero, 0, 15));
        const vec weighted = importance * nibble;
        total += importance, n += weighted, nn += weighted * nibble;
        w += importance * weights[c], nw += weighted * weights[c];
    }
    const vec spread = total * nn - n * n;
    const vec fitted = (total * nw - n * w) / spread;
    const vec scale = choose(spread > 1e-3f * total * total, fitted, scale_of(grid));
    return grid_of(scale, (w - scale * n) / total);
}

static void round_block(Block *block, const vec weights[STEP], const float *stretch) {
    vec lowest = 0, highest = 0;
    UNROLL for (int c = 0; c < STEP; c++)
        lowest = smaller(weights[c], lowest), highest = larger(weights[c], highest);
    const uvec grid = refit(grid_of((highest - lowest) / 15, lowest), weights, stretch);
    const vec inverse = 1 / scale_of(grid), zero = zero_of(grid);
    block->grid = __builtin_convertvector(grid, shorts);
    for (int v = 0; v < 4; v++) {
        uvec bits = 0;
        UNROLL for (int i = 0; i < 8; i++) {
            const vec nibble = clamp(weights[i % 2 * 16 + 4 * v + i / 2] * inverse + zero, 0, 15);
            bits |= (as_bits(nibble + ROUNDER) & 15) << 4 * i;
        }
        block->nibbles[v] = bits;
    }
}

// STEP stretched columns of LANES rows: a column in each vector, and a row in each lane.
static void load_block(vec weights[STEP], const Rounding *r, i64 row, i64 column) {
    const i64 rows = r->from->rows, columns = r->from->columns;
    if (r->from->type == TRANSPOSED) {
        for (i64 c = column; c < column + STEP; c++) {
            const weight *own = (const weight *)r->from->data + min(c, columns - 1) * rows + row;
            weights[c - column] = load_weights(own, rows - row) * r->stretch[c];
        }
        return;
    }
    const bool is_whole = row + LANES <= rows && column + STEP <= columns;
    const weight *first = float_row(r->from, row);
    // The rows of a group lie together, so the next one is fetched in address order.
    const char *ahead = (const char *)(first + LANES * (columns + column));
    UNROLL for (size_t byte = 0; byte < LANES * STEP * sizeof(weight); byte += LINE)
        __builtin_prefetch(ahead + byte, 0, 2);
    for (i64 part = 0; part < STEP; part += LANES) {
        const i64 start = column + part;
        const vec stretch = *(vec *)(r->stretch + start);
        vec square[LANES];
        if (is_whole) {
            UNROLL for (i64 i = 0; i < LANES; i++) square[i] = widen(first + i * columns + start);
        } else {
            UNROLL for (i64 i = 0; i < LANES; i++)
                square[i] = load_weights(first + min(i, rows - 1 - row) * columns + start,
                                         columns - start);
        }
        UNROLL for (i64 i = 0; i < LANES; i++) square[i] *= stretch;
        transpose(square);
        UNROLL for (i64 i = 0; i < LANES; i++) weights[part + i] = square[i];
    }
}

static void round_group(const Rounding *r, i64 row) {
    Block *block = group_of(&r->to, row);
    for (i64 column = 0; column < r->from->columns; column += STEP) {
        vec weights[STEP];
        load_block(weights, r, row, column);
        round_block(block++, weights, r->stretch + column);
    }
}

static void round_matrix(Thread thread, void *argument) {
    Rounding *r = argument;
    const i64 size = CLAIMED_GROUPS * LANES;
    for (i64 first; (first = claim(&r->claims) * size) < r->from->rows;)
        for (i64 row = first; row < min(first + size, r->from->rows); row += LANES)
            round_group(r, row);
}
