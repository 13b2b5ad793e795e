// The operations that work on one token's row at a time.
#pragma once
#include "experts.h"
#include "schedule.h"

enum { MAX_TAPS = 8 };         // of a convolution
enum { CLAIMED_TOKENS = 48 };  // in a pass of more, the threads claim tokens as they come free

// One token of a pass.
typedef struct {
    const Segment *segment;
    i64 node;       // in its tree
    i64 row;        // among the tokens that the operation runs on
    i64 whole_row;  // among all the tokens of the pass
} Token;

static void embed(const Op *op, float *out, i64 token) {
    const i64 size = op->matrix.columns;
    const weight *row = (const weight *)op->matrix.data + token * size;
    for (i64 i = 0; i < size; i += LANES)
        store(out + i, load_weights(row + i, size - i) * (float)op->scaled.scale, size - i);
}

// RMS normalization of as many floats as the gains have columns. Some norms have no gains.
static void normalize(const Op *op, float *out, const float *in) {
    const i64 size = op->matrix.columns;
    const weight *gains = op->matrix.data;
    vec squares = 0;
    for (i64 i = 0; i < size; i += LANES) {
        vec x = load(in + i, size - i);
        squares += x * x;
    }
    float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + (float)op->norm.epsilon);
    for (i64 i = 0; i < size; i += LANES) {
        vec gain = gains ? load_weights(gains + i, size - i) + (float)op->norm.offset : 1;
        store(out + i, load(in + i, size - i) * scale * gain, size - i);
    }
}

// Turns one head's query or key to its position.
static void rotate(float *head, const float *angles, i64 half) {
    for (i64 i = 0; i < half; i += LANES) {
        vec cosine = load(angles + i, half - i), sine = load(angles + half + i, half - i);
        vec low = load(head + i, half - i), high = load(head + half + i, half - i);
        store(head + i, low * cosine - high * sine, half - i);
        store(head + half + i, high * cosine + low * sine, half - i);
    }
}

static void store_in_cache(const Op *op, const float *in, Token token) {
    const Segment *segment = token.segment;
    const i64 size = op->in.width / op->store.heads, slot = segment->cached + token.node;
    for (i64 head = 0; head < op->store.heads; head++) {
        float *slots = slots_of(segment->stores, op->store.place, head, size);
        copy(slots + slot * size, in + head * size, size);
    }
}

INLINE vec activated(vec x, i64 activation) {
    if (activation == IDENTITY) return x;
    if (activation == SIGMOID) return sigmoid(x);
    // (1 + tanh(y)) / 2 = sigmoid(2 y)
    return x * sigmoid(activation == GELU ? 1.59576912f * (x + 0.044715f * x * x * x) : x);
}

// A causal convolution of each channel, over the stored inputs of a token and its ancestors.
// The constants are [taps, channels], for the token itself first.
static void convolve(const Op *op, float *out, Token token) {
    const Segment *segment = token.segment;
    const i64 size = op->out.width;
    const float *slots = slots_of(segment->stores, op->convolve.place, 0, size), *inputs[MAX_TAPS];
    const float *weights = op->matrix.data;
    i64 taps = 0;
    for (i64 other = token.node; taps < op->convolve.taps && other >= -segment->cached; other--)
        if (descends(segment, token.node, other))
            inputs[taps++] = slots + (segment->cached + other) * size;
    for (i64 i = 0; i < size; i += LANES) {
        vec sum = 0;
        for (i64 tap = 0; tap < taps; tap++)
            sum += load(weights + tap * size + i, size - i) * load(inputs[tap] + i, size - i);
        store(out + i, activated(sum, op->convolve.activation), size - i);
    }
}

// From each `stride` floats of the input, `size` floats, which it lays side by side.
static void gather(const Op *op, float *out, const float *in) {
    const i64 size = op->gather.size, stride = op->gather.stride;
    for (i64 part = 0; part < op->in.width / stride; part++)
        copy(out + op->gather.to + part * size, in + part * stride + op->gather.from, size);
}

// out *= activation(in), where `in` may be a single float.
static void gate(const Op *op, float *out, const float *in) {
    for (i64 i = 0, size = op->out.width; i < size; i += LANES) {
        const vec x = op->in.width == 1 ? *in : load(in + i, size - i);
        store(out + i, activated(x, op->gate.activation) * load(out + i, size - i), size - i);
    }
}

// The clamped SwiGLU of gpt-oss, whose input has a gate and a value in turn.
static void swiglu(const Op *op, float *out, const float *in) {
    const float limit = op->swiglu.limit, alpha = op->swiglu.alpha;
    for (i64 i = 0, size = op->out.width; i < size; i += LANES) {
        const i64 left = 2 * (size - i);
        const vec low = load(in + 2 * i, left), high = load(in + 2 * i + LANES, left - LANES);
        vec gates, values;
        gates.lo = low.even, gates.hi = high.even, values.lo = low.odd, values.hi = high.odd;
        gates = choose(gates > limit, limit, gates);
        values = choose(values > limit, limit, larger(-limit, values));
        store(out + i, (values + 1) * gates * sigmoid(gates * alpha), size - i);
    }
}

// out = kept * out + added * in
static void mix(float *out, float kept, const float *in, float added, i64 size) {
    for (i64 i = 0; i < size; i += LANES)
        store(out + i, kept * load(out + i, size - i) + added * load(in + i, size - i), size - i);
}

// Computes the highest logits again from the exact weights: those within a margin of the very
// highest, where that margin is halved for as long as it takes in too many.
static void rescore(const Matrix *exact, float *logits, const float *x) {
    enum { MOST = 64 };
    const i64 whole = exact->rows / LANES * LANES, size = exact->columns;
    vec tops = MASKED;
    for (i64 i = 0; i < whole; i += LANES) tops = larger(*(vec *)(logits + i), tops);
    float top = MASKED, margin = 4;
    for (i64 i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    i64 tokens[MOST], count = MOST + 1;
    for (; count > MOST && margin > 0.1f; margin /= 2) {
        count = 0;
        for (i64 i = 0; i < exact->rows && count <= MOST; i += LANES) {
            if (i < whole && !__builtin_reduce_or(*(vec *)(logits + i) > top - margin)) continue;
            for (i64 token = i; token < min(i + LANES, exact->rows); token++)
                if (logits[token] > top - margin && count++ < MOST) tokens[count - 1] = token;
        }
    }
    for (i64 n = 0; count <= MOST && n < count; n++) {
        const weight *row = float_row(exact, tokens[n]);
        vec sums = 0;
        for (i64 i = 0; i < size; i += LANES)
            sums += load_weights(row + i, size - i) * load(x + i, size - i);
        const float bias = exact->bias ? load_weights(exact->bias + tokens[n], 1)[0] : 0;
        logits[tokens[n]] = sum_lanes(sums) + bias;
    }
}

INLINE Input input_of(const Pass *p, const Op *op, Buffer packed) {
    const i64 tokens = batch_of(p, op)->tokens;
    return (Input){start_of(p, packed), tokens, op->matrix.columns, op->matmul.shift};
}

static void run_on_row(const Pass *p, const Op *op, Token token) {
    const i64 width = op->out.width;
    float *out = start_of(p, op->out) + token.row * width;
    float *in = start_of(p, op->in) + token.row * op->in.width;
    switch (op->kind) {
    case EMBED: return embed(op, out, token.segment->nodes[token.node].token);
    case SELECT: return copy(out, start_of(p, op->in) + token.whole_row * width, width);
    case NORM:  // of the whole row, or of each head
        for (i64 i = 0; i < width; i += op->matrix.columns) normalize(op, out + i, in + i);
        return;
    case PACK: return pack(&op->matrix, input_of(p, op, op->out), token.row, in);
    case ROPE: {
        const float *angles = p->angles + token.whole_row * p->angle_floats + op->rope.angle;
        for (i64 i = 0; i < width; i += op->rope.head_size)
            rotate(out + i, angles, op->rope.rotated / 2);
        return;
    }
    case STORE: return store_in_cache(op, in, token);
    case CONVOLVE: return convolve(op, out, token);
    case GATHER: return gather(op, out, in);
    case GATE: return gate(op, out, in);
    case SWIGLU: return swiglu(op, out, in);
    case ADD: return mix(out, 1, in, op->scaled.scale, width);
    case SCALE: return mix(out, op->scaled.scale, out, 0, width);
    case ROUTE: return route(op, (Choice *)out, in);
    case COMBINE: {
        const float *choices = start_of(p, op->side) + token.row * op->side.width;
        return combine(op, out, start_of(p, op->in), (const Choice *)choices);
    }
    case RESCORE: return rescore(&op->matrix, out, in);
    case TAP:
        copy(p->hidden + token.whole_row * p->program->tap_floats + op->tap.column, in,
             op->in.width);
    }
}

// Takes one token through all these operations while its rows are in L1.
static void run_on_token(const Pass *p, const Op *first, const Op *end, i64 row) {
    const Batch *batch = batch_of(p, first);
    const Segment *segment = batch->segments;
    while (row >= segment->row + segment->count) segment++;
    const Segment *whole = p->all.segments + (segment - batch->segments);
    const i64 node = segment->first + row - segment->row;
    for (const Op *op = first; op < end; op++)
        run_on_row(p, op, (Token){segment, node, row, whole->row + node - whole->first});
}

static void run_on_rows(Thread thread, const Pass *p, const Op *first, const Op *end,
                        Counter *jobs) {
    const i64 tokens = batch_of(p, first)->tokens;
    if (tokens > CLAIMED_TOKENS)
        for (i64 row; (row = claim(jobs)) < tokens;) run_on_token(p, first, end, row);
    else FOR_SHARE(row, thread, tokens) run_on_token(p, first, end, row);
}
