// out = x @ weights.T in float32, reading row-major weights where they lie.
//
// BLAS libraries repack the weights first, which costs several sweeps through memory. Here a tile
// of a few rows and tokens takes dot products along the rows, and prefetches later rows meanwhile,
// so memory and arithmetic overlap. The order of each sum depends only on the weights' shape and
// alignment: a token's result is the same in any batch and on any number of threads.
#pragma once
#include "matrix.h"
#include "tile.h"

enum {
    // Each tile of tokens meets a block of rows in turn. Long rows make a shorter block, since it
    // shares L2 with the next one and with the inputs.
    BLOCK_ROWS = 32,
    MIN_BLOCK_ROWS = 8,
    MAX_BLOCK_WEIGHTS = 128 * 1024 / sizeof(weight),
    // Columns at a time, so that a tile's inputs stay in L1 while the weights pass through.
    MAX_CHUNK = sizeof(weight) == 2 ? 1024 : 640,
    MAX_SWEEP_TILES = 96 / TILE_TOKENS,  // of tokens, in one sweep through the weights
    MAX_PANEL_FLOATS = 96 * 1024,        // inputs that stay in L2 during a sweep
};

INLINE i64 packed_size(i64 columns) { return round_up(columns, STEP); }

INLINE const weight *float_row(const Matrix *matrix, i64 row) {
    return (const weight *)matrix->data + row * matrix->columns;
}

// Tokens are divided into tiles of nearly equal size. This is the first token of one.
INLINE i64 first_token(i64 tile, i64 tokens) {
    return tokens * tile / ceil_div(tokens, TILE_TOKENS);
}

// A tile of tokens lies together, as [steps, tokens, STEP].
static void pack_floats(Input x, i64 token, const float *from, bool splits) {
    const i64 tile = ((token + 1) * ceil_div(x.tokens, TILE_TOKENS) - 1) / x.tokens;
    const i64 first = first_token(tile, x.tokens), count = first_token(tile + 1, x.tokens) - first;
    float *to = x.floats + first * packed_size(x.columns) + (token - first) * STEP, rotated[STEP];
    copy(rotated, from + x.columns - x.shift, x.shift);
    copy(rotated + x.shift, from, min(x.columns, STEP - x.shift));
    pack_step(to, rotated, x.columns, splits);
    for (i64 i = STEP; i < x.columns; i += STEP)
        pack_step(to + i * count, from + i - x.shift, x.columns - i, splits);
}

// The part of a matmul that one thread does with the same inputs in its L2 cache.
typedef struct {
    const Matrix *matrix;
    Input x;
    float *out;
    i64 tiles, tokens[MAX_SWEEP_TILES + 1];  // each tile's first token, and the end of the last
    i64 first_row, last_row, first_column, last_column, chunk;
    const weight *following;                 // what the thread reads after this panel
} Panel;

static void multiply_panel(const Panel *p) {
    const i64 stride = p->matrix->columns, whole_steps = stride / STEP * STEP;
    const i64 width = p->last_column - p->first_column;
    // Where the panel has whole rows, a stream is prefetched in address order, not by chunk.
    const bool in_order = width == stride;
    i64 block_rows = BLOCK_ROWS;
    while (block_rows > MIN_BLOCK_ROWS && block_rows * width > MAX_BLOCK_WEIGHTS) block_rows /= 2;
    // The next block is prefetched as TILE_ROWS streams of this many rows. Streams that share a
    // page would defeat the processor's own prefetcher.
    const i64 stream_rows = block_rows / TILE_ROWS;
    for (i64 row = p->first_row; row < p->last_row; row += block_rows) {
        const i64 rows = min(block_rows, p->last_row - row);
        const weight *block = float_row(p->matrix, row) - p->x.shift;
        const weight *next = block + block_rows * stride;
        if (row + rows == p->last_row) next = p->following - p->first_column;
        for (i64 t = 0, fetched = 0; t < p->tiles; t++) {
            const i64 token = p->tokens[t], tokens = p->tokens[t + 1] - token;
            // The tiles share out the next block's streams to prefetch, so that memory stays busy.
            const i64 streams = ceil_div(max(1, TILE_ROWS - fetched), p->tiles - t);
            const weight *ahead = next + fetched * stream_rows * stride;
            if (fetched >= TILE_ROWS) ahead = block;
            fetched += streams;
            for (i64 column = p->first_column, end; column < p->last_column; column = end) {
                end = min(column + p->chunk, column < whole_steps ? whole_steps : stride);
                const i64 whole_rows = column < whole_steps ? rows / TILE_ROWS * TILE_ROWS : 0;
                Strip strip = {
                    .x = p->x.floats + token * packed_size(stride) + column * tokens,
                    .weights = block + column, .weight_stride = stride,
                    .ahead = ahead + (in_order ? column * stream_rows : column),
                    .stream_stride = stream_rows * stride,
                    .ahead_stride = in_order ? end - column : stride,
                    .out = p->out + token * p->matrix->rows + row, .out_stride = p->matrix->rows,
                    .rows = whole_rows, .columns = end - column,
                    .wrapped = column ? 0 : p->x.shift, .add = column > 0,
                };
                run_strip(&strip, tokens, streams);
                strip.rows = rows;
                if (whole_rows < rows) run_edge(&strip, tokens, whole_rows);
            }
        }
    }
}

// These rows of out [tokens, rows]. It ends by prefetching `following`.
static void multiply_floats(const Matrix *matrix, Rows rows, Input x, float *out,
                            const weight *following) {
    const i64 columns = matrix->columns, tiles = ceil_div(x.tokens, TILE_TOKENS);
    const i64 sweeps = ceil_div(tiles, MAX_SWEEP_TILES);
    const weight *own = float_row(matrix, rows.first);
    Panel p = {matrix, x, out, .first_row = rows.first, .last_row = rows.last};
    p.chunk = round_up(ceil_div(columns, ceil_div(columns, MAX_CHUNK)), STEP);
    for (i64 sweep = 0; sweep < sweeps; sweep++) {
        const i64 first = tiles * sweep / sweeps;
        p.tiles = tiles * (sweep + 1) / sweeps - first;
        for (i64 t = 0; t <= p.tiles; t++) p.tokens[t] = first_token(first + t, x.tokens);
        const i64 width = max(1, MAX_PANEL_FLOATS / (p.tiles * TILE_TOKENS * p.chunk)) * p.chunk;
        for (p.first_column = 0; p.first_column < columns; p.first_column += width) {
            p.last_column = min(p.first_column + width, columns);
            p.following = p.last_column < columns ? own + p.last_column
                          : sweep + 1 < sweeps    ? own
                                                  : following;
            multiply_panel(&p);
        }
    }
}
