// The gated delta rule (Yang et al., 2024), over trees of tokens.
//
// A head's state is a matrix [key size, value size]. A token turns it into decay * state + key x
// change, where the change depends on the state. A pass leaves the cached text's state alone, and
// writes each node's update to the node's slot. A node's state is then the cached one after its
// ancestors' updates, and `keep_updates` applies those of the path that is kept. So a token's
// result has the same bits in a tree as in a chain, and no state is stored for any node.
#pragma once
#include "program.h"

enum { MAX_KEY_SIZE = 256, BAND = 2 };

// A state's columns are independent, so a band of them is taken through all tokens while in L1.
typedef vec Band[BAND];

typedef struct {
    float decay, beta;
    float query_scale, overlap;  // what normalizes the query, and that query's product with the key
    float vectors[];             // the normalized key, and then the change
} Update;
enum { UPDATE_FLOATS = sizeof(Update) / sizeof(float) };

INLINE i64 update_floats(const Recurrence *r) {
    return sizeof(Update) / sizeof(float) + r->key_size + r->value_size;
}

INLINE Update *update_at(const Recurrence *r, const Store *stores, i64 head, i64 slot) {
    const i64 size = update_floats(r);
    return (Update *)(slots_of(stores, r->updates, head, size) + slot * size);
}

// Bands are read with a stride, so memory is asked for the whole state first.
static float *fetch_state(const Recurrence *r, const Store *stores, i64 head) {
    const i64 size = r->key_size * r->value_size;
    float *state = stores[r->updates.store].states + (r->updates.part + head) * size;
    for (i64 i = 0; i < size; i += 16) __builtin_prefetch(state + i, 0, 2);
    return state;
}

static void load_band(const Recurrence *r, Band *band, const float *state, i64 column) {
    for (i64 i = 0; i < r->key_size; i++)
        UNROLL for (i64 v = 0, at = column; v < BAND; v++, at += LANES)
            band[i][v] = load(state + i * r->value_size + at, r->value_size - at);
}

static __attribute__((noinline)) void apply(const Recurrence *r, Band *band, const Update *update,
                                            i64 column) {
    const i64 size = r->key_size;
    const float decay = update->decay;
    Band change;
    UNROLL for (i64 v = 0, at = column; v < BAND; v++, at += LANES)
        change[v] = load(update->vectors + size + at, r->value_size - at);
    for (i64 i = 0; i < size; i++) {
        const float key = update->vectors[i];
        UNROLL for (int v = 0; v < BAND; v++) band[i][v] = band[i][v] * decay + key * change[v];
    }
}

static float dot(const float *a, const float *b, i64 size) {
    vec sums = 0;
    for (i64 i = 0; i < size; i += LANES) sums += load(a + i, size - i) * load(b + i, size - i);
    return sum_lanes(sums);
}

// log(1 + e^x), by the series log(1 + y) = 2 (z + z^3 / 3 + ...) in z = y / (2 + y) <= 1 / 3.
static float softplus(float x) {
    const float y = exponential(-__builtin_fabsf(x))[0], z = y / (2 + y);
    float series = 0;
    UNROLL for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0f / power;
    return (x > 0 ? x : 0) + 2 * z * series;
}

// One head of one token. Its row of `in` has all queries, then all keys, then all values.
typedef struct {
    const float *query, *key, *value;
} Projections;

INLINE Projections projections_of(const Recurrence *r, const float *row, i64 head) {
    const i64 keys = r->key_heads * r->key_size;
    const float *query = row + head / (r->heads / r->key_heads) * r->key_size;
    return (Projections){query, query + keys, row + 2 * keys + head * r->value_size};
}

// All of an update but its change. `gates` has each head's input for beta, then each one's for
// the decay. `constants` has each head's rate of decay, then the bias of each one's input.
static void begin_update(const Recurrence *r, Update *update, Projections own, const float *gates,
                         const float *constants, i64 head) {
    const i64 size = r->key_size, second = r->heads + head;
    const float key_scale = 1 / __builtin_sqrtf(dot(own.key, own.key, size) + 1e-6f);
    for (i64 i = 0; i < size; i += LANES)
        store(update->vectors + i, load(own.key + i, size - i) * key_scale, size - i);
    update->query_scale = 1 / __builtin_sqrtf((dot(own.query, own.query, size) + 1e-6f) * size);
    update->overlap = dot(own.query, update->vectors, size) * update->query_scale;
    update->beta = sigmoid(gates[head])[0];
    update->decay = exponential(-constants[head] * softplus(gates[second] + constants[second]))[0];
}

// A band of a token's change and of its output, from the state before the token.
static void read_band(const Recurrence *r, const Band *band, Update *update, Projections own,
                      float *out, i64 column) {
    Band recalled[2] = {0}, answered[2] = {0};  // two sums each, so that additions overlap
    for (i64 i = 0; i < r->key_size; i += 2)
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int v = 0; v < BAND; v++) {
                recalled[half][v] += update->vectors[i + half] * band[i + half][v];
                answered[half][v] += own.query[i + half] * band[i + half][v];
            }
    UNROLL for (i64 v = 0, at = column; v < BAND; v++, at += LANES) {
        const i64 left = r->value_size - at;
        const vec known = (recalled[0][v] + recalled[1][v]) * update->decay;
        const vec change = (load(own.value + at, left) - known) * update->beta;
        const vec old = (answered[0][v] + answered[1][v]) * (update->decay * update->query_scale);
        store(update->vectors + r->key_size + at, change, left);
        store(out + at, old + change * update->overlap, left);
    }
}

static void recur_on_head(const Pass *p, const Op *op, const Segment *s, i64 head) {
    const Recurrence *r = &op->recur;
    const float *state = fetch_state(r, s->stores, head);
    const float *in = start_of(p, op->in), *gates = start_of(p, op->side);
    Band band[MAX_KEY_SIZE];
    for (i64 column = 0; column < r->value_size; column += BAND * LANES) {
        i64 last = -1;  // the last node whose update the band has
        for (i64 node = s->first, row = s->row; node < s->first + s->count; node++, row++) {
            const Projections own = projections_of(r, in + row * op->in.width, head);
            Update *update = update_at(r, s->stores, head, s->cached + node);
            if (!column)
                begin_update(r, update, own, gates + row * op->side.width, op->matrix.data, head);
            if (node == s->first || !descends(s, node, last))
                load_band(r, band, state, column), last = -1;
            for (i64 other = last + 1; other < node; other++)
                if (descends(s, node, other))
                    apply(r, band, update_at(r, s->stores, head, s->cached + other), column),
                        last = other;
            float *out = start_of(p, op->out) + row * op->out.width + head * r->value_size;
            read_band(r, band, update, own, out, column);
        }
    }
}

static void recur(const Pass *p, const Op *op, Counter *jobs) {
    const i64 heads = op->recur.heads;
    for (i64 job; (job = claim(jobs)) < p->all.count * heads;)
        recur_on_head(p, op, p->all.segments + job / heads, job % heads);
}

// Moves all the states of one store on, by the updates in some consecutive slots.
typedef struct {
    Recurrence all;  // as one layer that has every part as a head
    const Store *store;
    i64 first, count;
} Advance;

static void advance_states(Thread thread, void *argument) {
    const Advance *a = argument;
    const Recurrence *r = &a->all;
    Band band[MAX_KEY_SIZE];
    FOR_SHARE(head, thread, r->heads) {
        float *state = fetch_state(r, a->store, head);
        for (i64 column = 0; column < r->value_size; column += BAND * LANES) {
            load_band(r, band, state, column);
            for (i64 slot = a->first; slot < a->first + a->count; slot++)
                apply(r, band, update_at(r, a->store, head, slot), column);
            for (i64 i = 0; i < r->key_size; i++)
                UNROLL for (i64 v = 0, at = column; v < BAND; v++, at += LANES)
                    store(state + i * r->value_size + at, band[i][v], r->value_size - at);
        }
    }
}
