// The matmul's inner loop: a few tokens against a few rows of weights, with the sums in registers.
#pragma once
#include "vector.h"

// The sums of a tile and their operands fill the registers.
#define TILE_ROWS (REGISTERS / 8)
enum {
    TILE_TOKENS = 6,
    STEP = 32,  // columns in one turn of the inner loop
    LINE = 64,  // bytes in a cache line
};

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

// Writes one step of a token's input, padded with zeros. With `splits`, each pair of vectors has
// the even columns and then the odd ones.
INLINE void pack_step(float *to, const float *from, i64 count, bool splits) {
    UNROLL for (int i = 0; i < STEP; i += 2 * LANES) {
        vec low = load(from + i, count - i), high = load(from + i + LANES, count - i - LANES);
        vec first = low, second = high;
        if (splits) {
            first.lo = low.even, first.hi = high.even;
            second.lo = low.odd, second.hi = high.odd;
        }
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
    vec even = __builtin_shufflevector(a, b, GROUPS(0, 2));
    return even + __builtin_shufflevector(a, b, GROUPS(1, 3));
}

typedef float Totals __attribute__((ext_vector_type(TILE_ROWS), aligned(4)));

// The sum of each vector's lanes.
INLINE Totals sum_rows(const vec sums[TILE_ROWS]) {
    vec pairs = add_pairs(sums[0], sums[1]);
    vec x = add_pairs(pairs, add_pairs(sums[TILE_ROWS - 2], sums[TILE_ROWS - 1]));
#if LANES == 16
    quad four = (x.lo + x.hi).lo + (x.lo + x.hi).hi;
#elif LANES == 8
    quad four = x.lo + x.hi;
#else
    quad four = x;
#endif
#if TILE_ROWS == 4
    return four;
#else
    return four.lo;
#endif
}

// One tile of tokens against a block of rows, over a chunk of the columns.
typedef struct {
    const float *x;         // [steps, tokens, STEP]
    const weight *weights;  // [rows, columns]
    const weight *ahead;    // the first stream to prefetch
    float *out;             // [tokens, rows]
    i64 rows, columns, weight_stride, out_stride;
    i64 stream_stride;      // from one stream to the next
    i64 ahead_stride;       // from one tile's part of a stream to the next's
    i64 wrapped;            // this many of each row's first columns lie one stride further on
    bool add;               // to what `out` holds
} Strip;

INLINE void multiply_step(vec sums[][TILE_ROWS], const weight *const w[TILE_ROWS], const float *x,
                          const int tokens) {
    UNROLL for (int part = 0; part < STEP / LANES; part++) {
        // Without this fence the compiler loads later parts early, and spills the sums.
        __asm__ volatile("" ::: "memory");
        vec weights[TILE_ROWS];
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            weights[r] = load_half(w[r] + part / 2 * 2 * LANES, part % 2);
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                sums[t][r] += weights[r] * *(const vec *)(x + t * STEP + part * LANES);
    }
}

// Prefetches a step of some streams, `distance` bytes from each row, and moves to the next step.
INLINE void advance(const weight *w[TILE_ROWS], const uintptr_t *distance, const int streams) {
    UNROLL for (int r = 0; r < streams; r++)
        UNROLL for (size_t byte = 0; byte < STEP * sizeof(weight); byte += LINE)
            __builtin_prefetch((void *)((uintptr_t)w[r] + distance[r] + byte), 0, 2);
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        w[r] += STEP;
        OPAQUE(w[r]);
    }
}

// A row's first step, with its wrapped columns, which are less than a line, in their place.
INLINE void unwrap(weight *to, const weight *row, const Strip *s) {
    const weight *end = row + (s->wrapped ? s->weight_stride : 0);
    ivec byte;
    UNROLL for (int i = 0; i < LANES; i++) byte[i] = i * sizeof(float);
    UNROLL for (int v = 0; v < STEP * sizeof(weight) / sizeof(vec); v++) {
        vec bits = as_floats(((const uvec *)row)[v]);  // a `uvec` may lie at any 16-bit weight
        ivec is_wrapped = byte + v * (int)sizeof(vec) < (int)(s->wrapped * sizeof(weight));
        if (v * sizeof(vec) < LINE)
            bits = choose(is_wrapped, as_floats(((const uvec *)end)[v]), bits);
        ((vec *)to)[v] = bits;
    }
}

INLINE void multiply_strip(Strip s, const int tokens, const int streams) {
    for (i64 row = 0; row < s.rows; row += TILE_ROWS) {
        vec sums[TILE_TOKENS][TILE_ROWS] = {0};
        _Alignas(LINE) weight first[TILE_ROWS][STEP];
        const weight *w[TILE_ROWS], *start[TILE_ROWS];
        uintptr_t distance[TILE_ROWS];
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            w[r] = s.weights + (row + r) * s.weight_stride;
            unwrap(first[r], w[r], &s);
            start[r] = first[r];
            const weight *stream = s.ahead + r * s.stream_stride;
            distance[r] = (uintptr_t)(stream + row / TILE_ROWS * s.ahead_stride) - (uintptr_t)w[r];
        }
        multiply_step(sums, start, s.x, tokens);
        advance(w, distance, streams);
        const float *end = s.x + tokens * s.columns;
        for (const float *x = s.x + tokens * STEP; x != end; x += tokens * STEP) {
            multiply_step(sums, w, x, tokens);
            advance(w, distance, streams);
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            Totals *out = (Totals *)(s.out + t * s.out_stride + row), total = sum_rows(sums[t]);
            *out = s.add ? *out + total : total;
        }
    }
}

// Whole tiles of rows and whole steps only. Tiles of tokens that are under half full come alone,
// and so prefetch every stream.
static __attribute__((noinline)) void run_strip(const Strip *strip, i64 tokens, i64 streams) {
    UNROLL for (int count = 1; count <= TILE_TOKENS; count++) {
        if (tokens != count) continue;
        if (count < TILE_TOKENS / 2 || streams == TILE_ROWS)
            multiply_strip(*strip, count, TILE_ROWS);
        else if (TILE_ROWS > 2 && streams == 2) multiply_strip(*strip, count, 2);
        else multiply_strip(*strip, count, 1);
    }
}

// Rows or columns that do not fill a tile run on padded copies, a step at a time.
static void run_edge(const Strip *s, i64 tokens, i64 first_row) {
    for (i64 row = first_row; row < s->rows; row += TILE_ROWS)
        for (i64 column = 0; column < s->columns; column += STEP) {
            const i64 rows = min(TILE_ROWS, s->rows - row);
            weight padded[TILE_ROWS][STEP] = {0};
            float sums[TILE_TOKENS][TILE_ROWS];
            for (i64 r = 0; r < rows; r++)
                for (i64 c = 0; c < min(STEP, s->columns - column); c++) {
                    i64 from = row + r + (column + c < s->wrapped);
                    padded[r][c] = s->weights[from * s->weight_stride + column + c];
                }
            const float *x = s->x + column * tokens;
            run_strip(&(Strip){x, *padded, *padded, *sums, TILE_ROWS, STEP, STEP, TILE_ROWS},
                      tokens, TILE_ROWS);
            for (i64 t = 0; t < tokens; t++)
                for (i64 r = 0; r < rows; r++) {
                    float *out = s->out + t * s->out_stride + row + r;
                    *out = s->add || column ? *out + sums[t][r] : sums[t][r];
                }
        }
}
