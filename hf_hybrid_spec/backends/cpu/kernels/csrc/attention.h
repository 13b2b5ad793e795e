// Tree attention over a float32 cache, for the queries that share one KV head.
//
// Each lane holds one query, so keys and values are read once, in Transformers' layout, and every
// sum runs over the keys in order. The softmax is in base 2 and its running maximum is an integer,
// which makes rescaling exact. A masked key adds an exact zero. So a query's result does not depend
// on whether its ancestors are cached or scattered in a tree.
#pragma once
#include "sequence.h"

enum {
    QUERY_VECTORS = 3,
    MAX_QUERIES = QUERY_VECTORS * LANES,
    KEY_TILE = 8,    // head sizes, and a store's capacity and first slot, are multiples of it
    KEY_BLOCK = 32,  // keys between two updates of the running maximum
    SPAN = 512,      // places in the text whose sums one thread takes
};
#define MASKED -1e30f
#define MIN_POWER -60.0f  // lighter keys count as zero, which keeps subnormals out of the sums

typedef vec Lanes[QUERY_VECTORS];  // one number for each query

typedef struct {
    Lanes top, total;  // the weights are 2^(score - top), and add up to `total`
    Lanes values[];    // [head size] weighted sums
} Sums;

INLINE i64 sums_floats(i64 head_size) { return (head_size + 2) * MAX_QUERIES; }

typedef struct {
    const Segment *segment;
    const float *keys, *values;  // [slots, head size]
    const Lanes *queries;        // [head size], scaled so that scores are powers of 2
    ivec enter[QUERY_VECTORS];   // each query's node
    ivec oldest[QUERY_VECTORS];  // the first place in its window
    i64 head_size, vectors;
    i64 start, stop;             // no query sees a slot outside these
} Group;

// With `transposed`, out[i] += sum over k of scalars[k][i] * lanes[k]; without, out[i] = sum over
// k of scalars[i][k] * lanes[k]; for i < KEY_TILE. It prefetches as many floats as it reads.
INLINE void multiply_lanes(Lanes *out, const float *scalars, i64 stride, const bool transposed,
                           const Lanes *lanes, i64 count, const float *ahead, const int vectors) {
    const int height = KEY_TILE * vectors < REGISTERS ? KEY_TILE : KEY_TILE / 2;
    const int turn = transposed ? 1 : 4;  // values of k between two updates of the pointers
    for (int base = 0; base < KEY_TILE; base += height) {
        vec sums[KEY_TILE][QUERY_VECTORS];
        const float *rows[KEY_TILE];
        UNROLL for (int i = 0; i < height; i++) {
            rows[i] = scalars + (base + i) * (transposed ? 1 : stride);
            UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = transposed ? out[base + i][v] : 0;
        }
        for (i64 k = 0; k < count; k += turn) {
            UNROLL for (int u = 0; u < turn; u++) {
                if (u % 2 == 0) __builtin_prefetch(ahead + (k + u) * KEY_TILE, 0, 2);
                UNROLL for (int i = 0; i < height; i++)
                    UNROLL for (int v = 0; v < vectors; v++)
                        sums[i][v] += rows[i][u] * lanes[k + u][v];
            }
            UNROLL for (int i = 0; i < height; i++) {
                rows[i] += transposed ? stride : turn;
                if (!transposed) OPAQUE(rows[i]);
            }
        }
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < vectors; v++) out[base + i][v] = sums[i][v];
    }
}

INLINE vec rescaling(vec from, vec to) {
    return choose(from - to < MIN_POWER, 0, exp2_integer(from - to));
}

static void clear_sums(Sums *sums, i64 head_size, i64 vectors) {
    for (i64 v = 0; v < vectors; v++) {
        sums->top[v] = MASKED / 2, sums->total[v] = 0;
        for (i64 d = 0; d < head_size; d++) sums->values[d][v] = 0;
    }
}

static void merge_sums(Sums *sums, const Sums *more, i64 head_size, i64 vectors) {
    for (i64 v = 0; v < vectors; v++) {
        vec top = larger(sums->top[v], more->top[v]);
        vec own = rescaling(sums->top[v], top), other = rescaling(more->top[v], top);
        sums->top[v] = top;
        sums->total[v] = sums->total[v] * own + more->total[v] * other;
        for (i64 d = 0; d < head_size; d++)
            sums->values[d][v] = sums->values[d][v] * own + more->values[d][v] * other;
    }
}

// Turns the scores of `count` keys from `slot` on into weights, and rescales the sums to match.
static void softmax_block(const Group *g, i64 span, i64 slot, i64 count, Lanes *scores,
                          Sums *sums) {
    const Segment *segment = g->segment;
    for (i64 v = 0; v < g->vectors; v++) {
        vec top = MASKED;
        for (i64 j = 0; j < count; j++) {
            int32_t place = slot + j;
            ivec seen = -1;
            if (place >= segment->cached) {
                Node node = segment->nodes[place - segment->cached];
                place = segment->cached + node.depth;
                seen = (g->enter[v] >= node.enter) & (g->enter[v] < node.leave);
                if (place / SPAN != span) seen = 0;
            }
            scores[j][v] = choose(seen & (g->oldest[v] <= place), scores[j][v], MASKED);
            top = larger(scores[j][v], top);
        }
        top = larger(nearest_integer(top), sums->top[v]);
        vec scale = rescaling(sums->top[v], top), total = sums->total[v] * scale;
        for (i64 j = 0; j < count; j++) {
            vec whole = nearest_integer(scores[j][v]);
            scores[j][v] = exp2_fraction(scores[j][v] - whole) * rescaling(whole, top);
            total += scores[j][v];
        }
        sums->top[v] = top, sums->total[v] = total;
        if (__builtin_reduce_or(scale != 1))
            for (i64 d = 0; d < g->head_size; d++) sums->values[d][v] *= scale;
    }
}

INLINE void attend_block(const Group *g, i64 span, i64 slot, i64 count, Sums *sums, int vectors) {
    const i64 size = g->head_size;
    const float *keys = g->keys + slot * size, *values = g->values + slot * size;
    Lanes scores[KEY_BLOCK];
    // The last tile may read unused slots, whose scores nothing looks at.
    for (i64 j = 0; j < count; j += KEY_TILE)
        multiply_lanes(scores + j, keys + j * size, size, false, g->queries, size,
                       keys + (KEY_BLOCK + j) * size, vectors);
    softmax_block(g, span, slot, count, scores, sums);
    for (i64 d = 0; d < size; d += KEY_TILE)
        multiply_lanes(sums->values + d, values + d, size, true, scores, count,
                       values + KEY_BLOCK * (size + d), vectors);
}

// The sums over the keys whose place in the text is in this span.
static void attend_span(const Group *g, i64 span, Sums *sums) {
    i64 start = max(span * SPAN, g->start / KEY_TILE * KEY_TILE), stop = (span + 1) * SPAN;
    // Below the fork, a node's slot may lie anywhere after its place.
    stop = stop > g->segment->cached + g->segment->fork ? g->stop : min(stop, g->stop);
    clear_sums(sums, g->head_size, g->vectors);
    for (i64 slot = start; slot < stop; slot += KEY_BLOCK)
        UNROLL for (int vectors = 1; vectors <= QUERY_VECTORS; vectors++)
            if (g->vectors == vectors)
                attend_block(g, span, slot, min(KEY_BLOCK, stop - slot), sums, vectors);
}
