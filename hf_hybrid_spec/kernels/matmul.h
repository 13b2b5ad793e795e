// out = x @ weights.T + bias, in float32, reading row-major weights where they lie.
//
// BLAS libraries repack the weights first, which costs several sweeps through memory. Here a tile
// of a few rows and tokens takes dot products along the rows, and prefetches later rows meanwhile,
// so memory and arithmetic overlap. The order of each sum depends only on the weights' shape and
// alignment: a token's result is the same in any batch and on any number of threads.
#pragma once
#include "threads.h"
#include "tile.h"

enum {
    // Each tile of tokens meets a block of rows in turn. Long rows make a shorter block, since it
    // shares L2 with the next one and with the inputs.
    BLOCK_ROWS = 32,
    MIN_BLOCK_ROWS = 8,
    MAX_BLOCK_WEIGHTS = 128 * 1024 / sizeof(weight),
    // Columns at a time, so that a tile's inputs stay in L1 while the weights pass through.
    MAX_CHUNK = sizeof(weight) == 2 ? 1024 : 640,
    MIN_BLOCKS = 4,                      // for each thread, if they are to claim some
    MAX_SWEEP_TILES = 96 / TILE_TOKENS,  // of tokens, in one sweep through the weights
    MAX_PANEL_FLOATS = 96 * 1024,        // inputs that stay in L2 during a sweep
};

typedef struct {
    const weight *weights, *bias;  // [rows, columns], and [rows] or null
    i64 rows, columns;
} Linear;

// The packed input of one or more layers. A tile of tokens lies together, as [steps, tokens, STEP].
//
// Weights mapped from a checkpoint seldom start on a cache line, and loads that straddle two lines
// cost a quarter of the speed. So each row is read from the start of its first line, with its last
// `shift` columns standing in for what lies before it, and the input is rotated to match.
typedef struct {
    float *floats;  // room for [tokens, packed_size(columns)]
    i64 tokens, columns, shift;
} Input;

INLINE i64 packed_size(i64 columns) { return round_up(columns, STEP); }

// The input of `count` layers. Any shift but their own would read beyond the weights' lines.
static Input input_of(const Linear *layers, i64 count, float *floats, i64 tokens) {
    uintptr_t offset = (uintptr_t)layers->weights % LINE;
    bool shifted = layers->columns % STEP == 0 && offset % sizeof(float) == 0;
    for (i64 i = 1; i < count; i++) shifted &= (uintptr_t)layers[i].weights % LINE == offset;
    return (Input){floats, tokens, layers->columns, shifted ? offset / sizeof(weight) : 0};
}

// Tokens are divided into tiles of nearly equal size. This is the first token of one.
INLINE i64 first_token(i64 tile, i64 tokens) {
    return tokens * tile / ceil_div(tokens, TILE_TOKENS);
}

static void pack(Input x, i64 token, const float *from) {
    const i64 tile = ((token + 1) * ceil_div(x.tokens, TILE_TOKENS) - 1) / x.tokens;
    const i64 first = first_token(tile, x.tokens), count = first_token(tile + 1, x.tokens) - first;
    float *to = x.floats + first * packed_size(x.columns) + (token - first) * STEP, rotated[STEP];
    copy(rotated, from + x.columns - x.shift, x.shift);
    copy(rotated + x.shift, from, min(x.columns, STEP - x.shift));
    pack_step(to, rotated, x.columns);
    for (i64 i = STEP; i < x.columns; i += STEP)
        pack_step(to + i * count, from + i - x.shift, x.columns - i);
}

// The part of a matmul that one thread does with the same inputs in its L2 cache.
typedef struct {
    const Linear *layer;
    Input x;
    float *out;
    i64 tiles, tokens[MAX_SWEEP_TILES + 1];  // each tile's first token, and the end of the last
    i64 first_row, last_row, first_column, last_column, chunk;
    const weight *following;                 // what the thread reads after this panel
} Panel;

static void multiply_panel(const Panel *p) {
    const i64 stride = p->layer->columns, whole_steps = stride / STEP * STEP;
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
        const weight *block = p->layer->weights + row * stride - p->x.shift;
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
                    .out = p->out + token * p->layer->rows + row, .out_stride = p->layer->rows,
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

typedef struct {
    i64 first, last;
} Rows;

INLINE const weight *row_of(const Linear *layer, i64 row) {
    return layer->weights + row * layer->columns;
}

// These rows of out [tokens, rows]. It ends by prefetching `following`.
static void multiply_rows(const Linear *layer, Rows rows, Input x, float *out,
                          const weight *following) {
    const i64 columns = layer->columns, tiles = ceil_div(x.tokens, TILE_TOKENS);
    const i64 sweeps = ceil_div(tiles, MAX_SWEEP_TILES);
    const weight *own = row_of(layer, rows.first);
    Panel p = {layer, x, out, .first_row = rows.first, .last_row = rows.last};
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
    for (i64 t = 0; layer->bias && t < x.tokens; t++)
        for (i64 row = rows.first; row < rows.last; row += LANES) {
            float *to = out + t * layer->rows + row;
            i64 left = rows.last - row;
            store(to, load(to, left) + load_weights(layer->bias + row, left), left);
        }
}

// Cores differ in speed, so each thread gets a fixed share of only the first rows, and the threads
// claim the rest a block at a time. That needs enough blocks, and inputs that stay in L2.
INLINE i64 fixed_rows(Thread thread, const Linear *layer, i64 tokens) {
    const i64 blocks = layer->rows / (BLOCK_ROWS * thread.count);
    if (thread.count == 1 || blocks < MIN_BLOCKS || tokens * layer->columns > MAX_PANEL_FLOATS)
        return layer->rows;
    return blocks / 2 * BLOCK_ROWS * thread.count;
}

INLINE Rows share_of(Thread thread, i64 rows) {
    const i64 tiles = ceil_div(rows, TILE_ROWS);
    return (Rows){min(tiles * thread.index / thread.count * TILE_ROWS, rows),
                  min(tiles * (thread.index + 1) / thread.count * TILE_ROWS, rows)};
}

// This thread's part of out [tokens, rows]. It starts to prefetch its part of `next`.
// `blocks` is shared by the threads, and zero at the start.
static void matmul(Thread thread, const Linear *layer, Input x, float *out, const Linear *next,
                   Counter *blocks) {
    const i64 fixed = fixed_rows(thread, layer, x.tokens);
    const weight *after = row_of(next, share_of(thread, fixed_rows(thread, next, x.tokens)).first);
    for (Rows rows = share_of(thread, fixed); rows.first < layer->rows;) {
        // Claiming a block ahead tells what to prefetch.
        i64 coming = fixed + BLOCK_ROWS * claim(blocks);
        multiply_rows(layer, rows, x, out, coming < layer->rows ? row_of(layer, coming) : after);
        rows = (Rows){coming, min(coming + BLOCK_ROWS, layer->rows)};
    }
}
