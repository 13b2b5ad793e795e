// out = x @ weights.T in float32, for the types of matrix that dequantize.h reads.
//
// A few tokens meet each vector of weights as it is widened. For more tokens, a chunk of a tile is
// widened once, into a buffer that stays in L1. Both ways add the same products in the same order,
// so a token's result is the same in any batch and on any number of threads.
#pragma once
#include "dequantize.h"
#include "floats.h"

enum {
    DIRECT_TOKENS = 2,                     // the most that do without the buffer
    CHUNK_PARTS = LANES == 16 ? 64 : 128,  // vectors along the columns of a chunk
};

// One tile of rows, over a chunk of the columns.
typedef struct {
    const Matrix *matrix;
    i64 row, first_column, last_column;
    i64 ahead;  // bytes from its weights to those that are prefetched
    vec *buffer;  // [parts, TILE_ROWS]
} Chunk;

// What one vector of weights is multiplied by: `span` floats, repeated across the lanes.
INLINE vec load_span(const float *x, const i64 span) {
    typedef uint64_t pairs __attribute__((ext_vector_type(LANES / 2)));
    typedef uint64_t pair __attribute__((aligned(4)));
    if (span == 2) return __builtin_bit_cast(vec, (pairs)(*(const pair *)x));
    return span == 1 ? (vec)*x : *(const vec *)x;
}

// Adds one token's sums over a chunk to its row of the output.
INLINE void add_sums(const Chunk *c, const i64 span, const vec sums[TILE_ROWS], float *out) {
    const bool adds = c->first_column > 0;
    out += c->row;
    if (span == LANES) {
        const Totals totals = sum_rows(sums);
        const i64 left = c->matrix->rows - c->row;
        if (left >= TILE_ROWS) *(Totals *)out = adds ? *(Totals *)out + totals : totals;
        else for (i64 r = 0; r < left; r++) out[r] = adds ? out[r] + totals[r] : totals[r];
        return;
    }
    UNROLL for (int v = 0; v < TILE_ROWS / span; v++) {
        vec totals = sums[v];
        if (span == 2) {
            totals.lo = sums[2 * v].even + sums[2 * v].odd;
            totals.hi = sums[2 * v + 1].even + sums[2 * v + 1].odd;
        }
        ((vec *)out)[v] = adds ? ((vec *)out)[v] + totals : totals;
    }
}

// Widens a chunk, and multiplies the tokens of `x` by it. With no tokens it fills the buffer.
INLINE void widen_chunk(const int type, const int tokens, const i64 precision, const Chunk *c,
                        const float *x, float *out) {
    const Matrix *matrix = c->matrix;
    const i64 span = span_of(type), parts = STEP / span, together = span == LANES ? parts : 2;
    const uint32_t size = matrix->scheme.group, groups = (uint32_t)matrix->columns / size;
    vec sums[DIRECT_TOKENS][TILE_ROWS] = {0}, *buffer = c->buffer;
    Reader reader;
    open_tile(type, &reader, matrix, c->row, c->first_column);
    float scales[TILE_ROWS][CHUNK_PARTS * LANES / STEP + 1];
    UNROLL for (int r = 0; r < (type == BNB_4BIT ? TILE_ROWS : 0); r++) {
        const uint32_t first = (uint32_t)c->first_column / size;
        const uint32_t last = (uint32_t)(c->last_column - 1) / size;
        bnb_scales(matrix, reader.row[r], first, last - first + 1, scales[r]);
        reader.coming[r] = scales[r];
    }
    for (i64 column = c->first_column, group = (uint32_t)column / size; column < c->last_column;) {
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            read_scales(type, &reader, matrix, r, group, groups, precision);
        for (const i64 stop = min(c->last_column, ++group * size); column < stop; column += STEP) {
            for (i64 first = 0; first < parts; first += together) {
                UNROLL for (int r = 0; r < (span == LANES ? TILE_ROWS : 1); r++) {
                    const i64 done = first * step_bytes(type) / parts;
                    __builtin_prefetch(reader.from[r] + done + c->ahead, 0, 2);
                }
                UNROLL for (int i = 0; i < together; i++)
                    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                        const i64 part = first + i, left = matrix->columns - column;
                        const vec w = dequantize(type, &reader, matrix, r, part, left, precision);
                        if (!tokens) *buffer++ = w;
                        UNROLL for (int t = 0; t < tokens; t++)
                            sums[t][r] += w * load_span(x + t * STEP + part * span, span);
                    }
            }
            UNROLL for (int r = 0; r < TILE_ROWS; r++) reader.from[r] += step_bytes(type);
            x += tokens * STEP;
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) add_sums(c, span, sums[t], out + t * matrix->rows);
}

static __attribute__((noinline)) void run_widening(const Chunk *c, i64 tokens, const float *x,
                                                   float *out) {
    const i64 precision = c->matrix->scheme.precision;
    UNROLL for (int type = SINGLES; type < MATRIX_TYPES; type++)
        UNROLL for (int count = 0; count <= DIRECT_TOKENS; count++) {
            if (c->matrix->type != type || tokens != count) continue;
            if (type == QUANTO_INT4_CPU && WEIGHT_PRECISION != BRAIN_HALF) continue;  // never made
            // These types round often, so the usual precision is compiled in.
            if ((type == BNB_4BIT || type == BNB_4BIT_CPU) && precision == WEIGHT_PRECISION)
                widen_chunk(type, count, WEIGHT_PRECISION, c, x, out);
            else widen_chunk(type, count, precision, c, x, out);
        }
}

INLINE void multiply_buffer(const i64 span, const int tokens, const Chunk *c, const float *x,
                            float *out) {
    vec sums[TILE_TOKENS][TILE_ROWS] = {0};
    const vec *w = c->buffer;
    for (i64 column = c->first_column; column < c->last_column; column += STEP, x += tokens * STEP)
        for (const float *own = x; own < x + STEP; own += span, w += TILE_ROWS)
            UNROLL for (int t = 0; t < tokens; t++) {
                const vec input = load_span(own + t * STEP, span);
                UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[t][r] += w[r] * input;
            }
    UNROLL for (int t = 0; t < tokens; t++) add_sums(c, span, sums[t], out + t * c->matrix->rows);
}

static __attribute__((noinline)) void run_buffer(const Chunk *c, i64 tokens, const float *x,
                                                 float *out) {
    const i64 span = span_of(c->matrix->type);
    UNROLL for (int count = DIRECT_TOKENS + 1; count <= TILE_TOKENS; count++) {
        if (tokens != count) continue;
        if (span == LANES) multiply_buffer(LANES, count, c, x, out);
        else if (span == 2) multiply_buffer(2, count, c, x, out);
        else multiply_buffer(1, count, c, x, out);
    }
}

// These rows of out [tokens, rows]. It ends by prefetching `following`. As in floats.h, it sweeps
// through the weights with a panel of inputs that stays in L2.
static void multiply_widened(const Matrix *matrix, Rows rows, Input x, float *out,
                             const uint8_t *following) {
    _Alignas(LINE) vec buffer[CHUNK_PARTS * TILE_ROWS];
    const i64 type = matrix->type, height = height_of(type), chunk = CHUNK_PARTS * span_of(type);
    const i64 tiles = ceil_div(x.tokens, TILE_TOKENS), sweeps = ceil_div(tiles, MAX_SWEEP_TILES);
    Chunk c = {matrix, .buffer = buffer};
    for (i64 sweep = 0; sweep < sweeps; sweep++) {
        const i64 first = tiles * sweep / sweeps, count = tiles * (sweep + 1) / sweeps - first;
        const i64 width = max(1, MAX_PANEL_FLOATS / (count * TILE_TOKENS * chunk)) * chunk;
        i64 starts[MAX_SWEEP_TILES + 1];
        for (i64 t = 0; t <= count; t++) starts[t] = first_token(first + t, x.tokens);
        for (i64 panel = 0; panel < x.columns; panel += width)
            for (c.row = rows.first; c.row < rows.last; c.row += height) {
                const i64 next = c.row + height, end = min(panel + width, x.columns);
                c.ahead = (next < rows.last ? bytes_of_row(type, matrix, next) : following) -
                          bytes_of_row(type, matrix, c.row);
                for (c.first_column = panel; c.first_column < end; c.first_column += chunk) {
                    const bool is_direct = x.tokens <= DIRECT_TOKENS;
                    const float *inputs = x.floats + c.first_column * x.tokens;
                    c.last_column = min(c.first_column + chunk, end);
                    run_widening(&c, is_direct ? x.tokens : 0, inputs, out);
                    for (i64 t = 0; t < count && !is_direct; t++) {
                        const i64 token = starts[t], tokens = starts[t + 1] - token;
                        inputs = x.floats + token * packed_size(x.columns);
                        inputs += c.first_column * tokens;
                        run_buffer(&c, tokens, inputs, out + token * matrix->rows);
                    }
                }
            }
    }
}
