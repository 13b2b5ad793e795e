// out = x @ weights.T + bias, in float32, reading row-major weights where they lie.
//
// BLAS libraries repack the weights first, which costs several sweeps through memory. Here a tile
// of a few rows and tokens takes dot products along the rows, and prefetches later rows meanwhile,
// so memory and arithmetic overlap. The order of each sum depends only on the number of columns:
// a token's result is the same in any batch and on any number of threads.
#pragma once
#include "threads.h"

enum {
    TILE_ROWS = 4,
    TILE_TOKENS = REGISTERS == 32 ? 6 : 3,  // the sums and their operands fill the registers
    STEP = 32,                              // columns in one turn of the inner loop
    MAX_CHUNK = 1024,                       // columns at a time: a tile's inputs stay in L1
    BLOCK_ROWS = 32,                        // rows that each tile of tokens meets in turn
    MAX_SWEEP = 96,                         // tokens in one sweep through the weights
    MAX_PANEL_FLOATS = 96 * 1024,           // inputs that stay in L2 during a sweep
};

typedef struct {
    const weight *weights, *bias;  // [rows, columns], and [rows] or null
    i64 rows, columns;
} Linear;

INLINE i64 packed_size(i64 columns) { return round_up(columns, STEP); }

// A pair of vectors holds 2 * LANES columns. With bfloat16 the first has the even columns and the
// second the odd ones, because a shift or a mask then widens a weight.
INLINE vec load_half(const weight *pair, int half) {
#ifdef BFLOAT16
    uvec bits = *(const uvec *)pair;
    return as_floats(half ? bits & 0xffff0000 : bits << 16);
#else
    return widen(pair + half * LANES);
#endif
}

// One token's input in the order of `load_half`, padded with zeros. It may be packed in place.
static void pack(float *to, const float *from, i64 columns) {
    for (i64 i = 0; i < packed_size(columns); i += 2 * LANES) {
        vec low = load(from + i, columns - i), high = load(from + i + LANES, columns - i - LANES);
        vec first = low, second = high;
#ifdef BFLOAT16
        first.lo = low.even, first.hi = high.even;
        second.lo = low.odd, second.hi = high.odd;
#endif
        *(vec *)(to + i) = first;
        *(vec *)(to + i + LANES) = second;
    }
}

// Shuffle indices that repeat a pattern in each group of four lanes.
#define GROUP(g, a, b) g + a, g + b, LANES + g + a, LANES + g + b
#if LANES == 16
#define GROUPS(a, b) GROUP(0, a, b), GROUP(4, a, b), GROUP(8, a, b), GROUP(12, a, b)
#elif LANES == 8
#define GROUPS(a, b) GROUP(0, a, b), GROUP(4, a, b)
#else
#define GROUPS(a, b) GROUP(0, a, b)
#endif

INLINE vec add_pairs(vec a, vec b) {
    return __builtin_shufflevector(a, b, GROUPS(0, 2)) + __builtin_shufflevector(a, b, GROUPS(1, 3));
}

// The sum of each of four vectors' lanes.
INLINE quad sum_rows(const vec sums[TILE_ROWS]) {
    vec x = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
#if LANES == 16
    return (x.lo + x.hi).lo + (x.lo + x.hi).hi;
#elif LANES == 8
    return x.lo + x.hi;
#else
    return x;
#endif
}

typedef struct {
    const float *x;         // [tokens, columns], packed
    const weight *weights;  // [TILE_ROWS, columns]
    const weight *ahead;    // [ahead_rows, columns], to prefetch
    float *out;             // [tokens, TILE_ROWS]
    i64 x_stride, weight_stride, out_stride, columns, ahead_rows;
    bool add;               // to what `out` holds
} Tile;

INLINE void prefetch_step(const weight *from) {
    UNROLL for (size_t byte = 0; byte < STEP * sizeof(weight); byte += 64)
        __builtin_prefetch((const char *)from + byte, 0, 2);
}

INLINE void multiply_tile(const Tile *tile, const int tokens) {
    vec sums[TILE_TOKENS][TILE_ROWS] = {0};
    const float *x = tile->x;
    const weight *w = tile->weights, *ahead = tile->ahead, *end = w + tile->columns;
    const i64 stride = tile->weight_stride, x_stride = tile->x_stride, rows = tile->ahead_rows;
    for (; w < end; w += STEP, x += STEP, ahead += STEP) {
        if (rows > 0) prefetch_step(ahead);
        if (rows > 1) prefetch_step(ahead + stride);
        if (rows > 2) prefetch_step(ahead + 2 * stride), prefetch_step(ahead + 3 * stride);
        UNROLL for (int part = 0; part < STEP / LANES; part++) {
            // Without this fence the compiler loads later parts early, and spills the sums.
            __asm__ volatile("" ::: "memory");
            UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                vec row = load_half(w + r * stride + part / 2 * 2 * LANES, part % 2);
                UNROLL for (int t = 0; t < tokens; t++)
                    sums[t][r] += row * *(const vec *)(x + t * x_stride + part * LANES);
            }
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        quad *out = (quad *)(tile->out + t * tile->out_stride);
        *out = tile->add ? *out + sum_rows(sums[t]) : sum_rows(sums[t]);
    }
}

static __attribute__((noinline)) void run_tile(const Tile *tile, i64 tokens) {
    UNROLL for (int count = 1; count <= TILE_TOKENS; count++)
        if (tokens == count) multiply_tile(tile, count);
}

// A tile that sticks out of the matrix runs on padded copies, a step at a time.
static void run_edge_tile(const Tile *tile, i64 tokens, i64 rows) {
    for (i64 column = 0; column < tile->columns; column += STEP) {
        weight padded[TILE_ROWS][STEP] = {0};
        float sums[TILE_TOKENS][TILE_ROWS];
        for (i64 r = 0; r < rows; r++)
            for (i64 c = 0; c < min(STEP, tile->columns - column); c++)
                padded[r][c] = tile->weights[r * tile->weight_stride + column + c];
        Tile step = {tile->x + column, *padded, 0, *sums, tile->x_stride, STEP, TILE_ROWS, STEP};
        run_tile(&step, tokens);
        for (i64 t = 0; t < tokens; t++)
            for (i64 r = 0; r < rows; r++) {
                float *out = tile->out + t * tile->out_stride + r;
                *out = tile->add || column ? *out + sums[t][r] : sums[t][r];
            }
    }
}

INLINE i64 first_row(const Linear *layer, i64 thread, i64 threads) {
    return min(ceil_div(layer->rows, TILE_ROWS) * thread / threads * TILE_ROWS, layer->rows);
}

// The part of a matmul that one thread does with the same inputs in its L2 cache.
typedef struct {
    const Linear *layer;
    const float *x;
    float *out;
    i64 tokens, first_row, last_row, first_column, last_column, chunk;
    const weight *following;  // what the thread reads after this panel
} Panel;

static void multiply_panel(const Panel *p) {
    const i64 stride = p->layer->columns, tiles = ceil_div(p->tokens, TILE_TOKENS);
    const i64 whole_steps = stride / STEP * STEP;
    // The tiles of tokens take turns to prefetch each row, so that memory is busy all the time.
    const i64 ahead_rows = tiles == 1 ? 4 : tiles < 4 ? 2 : 1;
    Tile tile = {.x_stride = packed_size(stride), .weight_stride = stride};
    tile.out_stride = p->layer->rows;
    for (i64 block = p->first_row; block < p->last_row; block += BLOCK_ROWS)
        for (int t = 0; t < tiles; t++) {
            i64 token = (int)p->tokens * t / (int)tiles;
            i64 tokens = (int)p->tokens * (t + 1) / (int)tiles - token;
            for (i64 column = p->first_column, end; column < p->last_column; column = end) {
                end = min(column + p->chunk, column < whole_steps ? whole_steps : stride);
                tile.x = p->x + token * tile.x_stride + column;
                tile.columns = end - column;
                tile.add = column > 0;
                i64 turn = t;
                for (i64 row = block; row < min(block + BLOCK_ROWS, p->last_row); row += TILE_ROWS) {
                    i64 beyond = row + BLOCK_ROWS - p->last_row;
                    tile.weights = p->layer->weights + row * stride + column;
                    tile.out = p->out + token * tile.out_stride + row;
                    tile.ahead = beyond < 0 ? tile.weights + BLOCK_ROWS * stride
                                            : p->following + beyond * stride + column - p->first_column;
                    tile.ahead += turn * ahead_rows * stride;
                    tile.ahead_rows = turn * ahead_rows < TILE_ROWS ? ahead_rows : 0;
                    turn = turn + 1 < tiles ? turn + 1 : 0;
                    i64 rows = min(TILE_ROWS, p->last_row - row);
                    if (rows == TILE_ROWS && column < whole_steps) run_tile(&tile, tokens);
                    else run_edge_tile(&tile, tokens, rows);
                }
            }
        }
}

// This thread's rows of out [tokens, rows], from packed x. It starts to prefetch `next`.
static void matmul(Thread thread, const Linear *layer, const float *x, i64 tokens, float *out,
                   const Linear *next) {
    const i64 columns = layer->columns, sweeps = ceil_div(tokens, MAX_SWEEP);
    Panel p = {layer, .first_row = first_row(layer, thread.index, thread.count)};
    p.last_row = first_row(layer, thread.index + 1, thread.count);
    p.chunk = round_up(ceil_div(columns, ceil_div(columns, MAX_CHUNK)), STEP);
    const weight *own = layer->weights + p.first_row * columns;
    const weight *after = next->weights + first_row(next, thread.index, thread.count) * next->columns;
    for (i64 sweep = 0; sweep < sweeps; sweep++) {
        i64 token = tokens * sweep / sweeps;
        p.tokens = tokens * (sweep + 1) / sweeps - token;
        p.x = x + token * packed_size(columns);
        p.out = out + token * layer->rows;
        i64 width = max(1, MAX_PANEL_FLOATS / (p.tokens * p.chunk)) * p.chunk;
        for (p.first_column = 0; p.first_column < columns; p.first_column += width) {
            p.last_column = min(p.first_column + width, columns);
            p.following = p.last_column < columns ? own + p.last_column
                          : sweep + 1 < sweeps    ? own
                                                  : after;
            multiply_panel(&p);
        }
    }
    if (!layer->bias) return;
    for (i64 t = 0; t < tokens; t++)
        for (i64 row = p.first_row; row < p.last_row; row += LANES) {
            float *to = out + t * layer->rows + row;
            i64 left = p.last_row - row;
            store(to, load(to, left) + load_weights(layer->bias + row, left), left);
        }
}
