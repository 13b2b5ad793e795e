// The entry points: one linear layer, and one pass of a Llama-shaped decoder.
// Every thread runs the whole pass, takes its share of each step, and waits at the barriers.
#include "schedule.h"

typedef struct {
    const Linear *layer;
    const float *x;
    float *packed, *out;
    i64 tokens;
} LinearCall;

static void run_linear(Thread thread, void *argument) {
    const LinearCall *call = argument;
    const Input input = input_of(call->layer, 1, call->packed, call->tokens);
    FOR_SHARE(t, thread, input.tokens) pack(input, t, call->x + t * input.columns);
    barrier(thread);
    matmul(thread, call->layer, input, call->out, call->layer);
}

// `packed` has room for [tokens, packed_size(columns)].
void linear(const OpenMP *openmp, i64 threads, const weight *weights, i64 rows, i64 columns,
            const float *x, i64 tokens, float *packed, float *out) {
    Linear layer = {weights, 0, rows, columns};
    parallel(openmp, threads, run_linear, &(LinearCall){&layer, x, packed, out, tokens});
}

// The activations of a pass. Each has a row for every token.
typedef struct {
    const Pass *pass;
    float *residual, *selected, *update, *packed, *queries, *keys, *values, *attended, *gate, *up;
    float *scratch, *partials;
    i64 claimed;
} State;

static float *take(const Pass *pass, i64 *used, i64 floats) {
    float *start = (float *)((uintptr_t)pass->workspace + *used * sizeof(float));
    *used += round_up(floats, STEP);
    return start;
}

// Divides the workspace, and returns the floats that it must hold.
static i64 lay_out(const Pass *p, State *s) {
    const Model *m = p->model;
    const i64 tokens = p->all.tokens, width = m->heads * m->head_size;
    i64 used = 0;
    *s = (State){p};
    s->residual = take(p, &used, tokens * m->hidden_size);
    s->selected = take(p, &used, p->wanted.tokens * m->hidden_size);
    s->update = take(p, &used, tokens * m->hidden_size);
    s->packed = take(p, &used, tokens * packed_size(max(max(m->hidden_size, m->mlp_size), width)));
    // Attention is over before the MLP starts, so they share memory.
    i64 mlp = used;
    s->gate = take(p, &mlp, tokens * m->mlp_size);
    s->up = take(p, &mlp, tokens * m->mlp_size);
    s->queries = take(p, &used, tokens * width);
    s->attended = take(p, &used, tokens * width);
    s->keys = take(p, &used, tokens * m->kv_heads * m->head_size);
    s->values = take(p, &used, tokens * m->kv_heads * m->head_size);
    s->scratch = take(p, &used, p->threads * 3 * sums_floats(m->head_size));
    s->partials = take(p, &used, max(partials_floats(m, &p->all, p->threads),
                                     partials_floats(m, &p->wanted, p->threads)));
    return max(used, mlp);
}

static void rms_norm(const Model *m, Norm norm, float *to, const float *from, i64 size) {
    vec squares = 0;
    for (i64 i = 0; i < size; i += LANES) {
        vec x = load(from + i, size - i);
        squares += x * x;
    }
    float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + (float)norm.epsilon);
    for (i64 i = 0; i < size; i += LANES) {
        vec gain = load_weights(norm.weights + i, size - i) + (float)m->norm_offset;
        store(to + i, load(from + i, size - i) * scale * gain, size - i);
    }
}

// The normalized rows of x, as the input of `count` consecutive layers.
static Input normalize(Thread thread, State *s, Norm norm, const float *x, i64 tokens,
                       const Linear *layers, i64 count) {
    const Model *m = s->pass->model;
    const Input input = input_of(layers, count, s->packed, tokens);
    FOR_SHARE(t, thread, tokens) {
        float *normed = s->update + t * m->hidden_size;
        rms_norm(m, norm, normed, x + t * m->hidden_size, m->hidden_size);
        pack(input, t, normed);
    }
    barrier(thread);
    return input;
}

// x += update. No barrier follows: `normalize` and `tap` give each thread the same rows.
static void add_update(Thread thread, State *s, Norm norm, float *x, i64 tokens) {
    const i64 size = s->pass->model->hidden_size;
    FOR_SHARE(t, thread, tokens) {
        float *update = s->update + t * size, *row = x + t * size;
        if (norm.weights) rms_norm(s->pass->model, norm, update, update, size);
        for (i64 i = 0; i < size; i += LANES)
            store(row + i, load(row + i, size - i) + load(update + i, size - i), size - i);
    }
}

// One head's query or key, normalized if the layer does so, and rotated to its position.
static void place_head(const Model *m, Norm norm, const float *angles, float *head) {
    const i64 half = m->head_size / 2;
    if (norm.weights) rms_norm(m, norm, head, head, m->head_size);
    for (i64 i = 0; angles && i < half; i += LANES) {
        vec cosine = load(angles + i, half - i), sine = load(angles + half + i, half - i);
        vec low = load(head + i, half - i), high = load(head + half + i, half - i);
        store(head + i, low * cosine - high * sine, half - i);
        store(head + half + i, high * cosine + low * sine, half - i);
    }
}

enum { QUERIES = 1, KEYS_AND_VALUES = 2 };

// Computes the batch's queries, or writes its keys and values to the caches, or both.
static void project(Thread thread, State *s, i64 index, const Batch *batch, float *x, int parts) {
    const Pass *p = s->pass;
    const Model *m = p->model;
    const Layer *layer = m->layers + index;
    const i64 size = m->head_size, tokens = batch->tokens;
    const Input input = normalize(thread, s, layer->before_attention, x, tokens, &layer->query, 3);
    if (parts & QUERIES) matmul(thread, &layer->query, input, s->queries, &layer->key);
    if (parts & KEYS_AND_VALUES) {
        matmul(thread, &layer->key, input, s->keys, &layer->value);
        matmul(thread, &layer->value, input, s->values, &layer->output);
    }
    barrier(thread);
    const Segment *segment = batch->segments;
    FOR_SHARE(t, thread, tokens) {
        while (t >= segment->row + segment->count) segment++;
        const Segment *whole = p->all.segments + (segment - batch->segments);
        i64 node = segment->first + t - segment->row, row = whole->row + node - whole->first;
        const float *angles = 0;
        if (layer->rotary >= 0) angles = p->angles + (layer->rotary * p->all.tokens + row) * size;
        for (i64 h = 0; parts & QUERIES && h < m->heads; h++)
            place_head(m, layer->query_norm, angles, s->queries + (t * m->heads + h) * size);
        for (i64 h = 0; parts & KEYS_AND_VALUES && h < m->kv_heads; h++) {
            i64 from = (t * m->kv_heads + h) * size, to = (segment->cached + node) * size;
            place_head(m, layer->key_norm, angles, s->keys + from);
            copy(cache_head(m, segment, index, false, h) + to, s->keys + from, size);
            copy(cache_head(m, segment, index, true, h) + to, s->values + from, size);
        }
    }
    if (thread.index == 0) s->claimed = 0;
    barrier(thread);
}

// gate = activation(gate) * up, on the columns that this thread has just computed.
static void activate(Thread thread, State *s, const Layer *layer, i64 tokens) {
    const i64 first = share_of(thread, &layer->gate).first, last = share_of(thread, &layer->gate).last;
    for (i64 t = 0; t < tokens; t++)
        for (i64 i = first, at = t * layer->gate.rows + i; i < last; i += LANES, at += LANES) {
            vec x = load(s->gate + at, last - i);
            // (1 + tanh(y)) / 2 = sigmoid(2 y)
            vec y = layer->gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
            store(s->gate + at, x * sigmoid(y) * load(s->up + at, last - i), last - i);
        }
}

// update = x @ layer.T, once every thread has written its part of x.
static void project_back(Thread thread, State *s, const Linear *layer, const float *x, i64 tokens,
                         const Linear *next) {
    barrier(thread);
    const Input input = input_of(layer, 1, s->packed, tokens);
    FOR_SHARE(t, thread, tokens) pack(input, t, x + t * layer->columns);
    barrier(thread);
    matmul(thread, layer, input, s->update, next);
    barrier(thread);
}

// The rest of a layer, after `project`.
static void finish_layer(Thread thread, State *s, i64 index, const Batch *batch, float *x) {
    const Model *m = s->pass->model;
    const Layer *layer = m->layers + index;
    const Linear *next = index + 1 < m->layer_count ? &layer[1].query : &m->head;
    const i64 tokens = batch->tokens;
    Attention a = {m, batch, index, s->queries, s->attended, s->scratch, s->partials, &s->claimed};
    attention(thread, &a, s->pass->threads);
    project_back(thread, s, &layer->output, s->attended, tokens, &layer->gate);
    add_update(thread, s, layer->after_attention, x, tokens);

    const Input input = normalize(thread, s, layer->before_mlp, x, tokens, &layer->gate, 2);
    matmul(thread, &layer->gate, input, s->gate, &layer->up);
    matmul(thread, &layer->up, input, s->up, &layer->down);
    activate(thread, s, layer, tokens);
    project_back(thread, s, &layer->down, s->gate, tokens, next);
    add_update(thread, s, layer->after_mlp, x, tokens);
}

static void embed(Thread thread, State *s) {
    const Model *m = s->pass->model;
    const i64 size = m->hidden_size;
    const Segment *segment = s->pass->all.segments;
    FOR_SHARE(t, thread, s->pass->all.tokens) {
        while (t >= segment->row + segment->count) segment++;
        i64 token = segment->nodes[segment->first + t - segment->row].token;
        for (i64 i = 0; i < size; i += LANES) {
            vec x = load_weights(m->embedding.weights + token * size + i, size - i);
            store(s->residual + t * size + i, x * (float)m->embedding_scale, size - i);
        }
    }
}

// Returns the residual stream as hidden state `index`, if that was asked for.
static void tap(Thread thread, State *s, i64 index) {
    const Pass *p = s->pass;
    const i64 size = p->model->hidden_size;
    for (i64 i = 0; i < p->tap_count; i++)
        if (p->taps[i] == index)
            FOR_SHARE(t, thread, p->all.tokens)
                copy(p->hidden + (t * p->tap_count + i) * size, s->residual + t * size, size);
}

// Gathers the rows whose logits are wanted.
static void select_wanted(Thread thread, State *s) {
    const Pass *p = s->pass;
    const i64 size = p->model->hidden_size;
    barrier(thread);
    FOR_SHARE(i, thread, p->all.count) {
        const Segment *whole = p->all.segments + i, *tail = p->wanted.segments + i;
        const float *from = s->residual + (whole->row + tail->first - whole->first) * size;
        copy(s->selected + tail->row * size, from, tail->count * size);
    }
    barrier(thread);
}

static void run_pass(Thread thread, void *argument) {
    State *s = argument;
    const Pass *p = s->pass;
    const Model *m = p->model;
    // Tokens without logits need only keys and values from the last layer, unless it is tapped.
    bool shortcut = p->wanted.tokens < p->all.tokens;
    for (i64 i = 0; i < p->tap_count; i++) shortcut &= p->taps[i] != m->layer_count;
    const i64 whole_layers = m->layer_count - shortcut;

    embed(thread, s);
    tap(thread, s, 0);
    for (i64 index = 0; index < whole_layers; index++) {
        project(thread, s, index, &p->all, s->residual, QUERIES | KEYS_AND_VALUES);
        finish_layer(thread, s, index, &p->all, s->residual);
        tap(thread, s, index + 1);
    }
    if (shortcut) project(thread, s, whole_layers, &p->all, s->residual, KEYS_AND_VALUES);
    if (!p->wanted.tokens) return;
    select_wanted(thread, s);
    if (shortcut) {
        project(thread, s, whole_layers, &p->wanted, s->selected, QUERIES);
        finish_layer(thread, s, whole_layers, &p->wanted, s->selected);
    }
    const Input input = normalize(thread, s, m->norm, s->selected, p->wanted.tokens, &m->head, 1);
    matmul(thread, &m->head, input, p->logits, &m->layers->query);
}

i64 workspace_floats(const Pass *pass) {
    State state;
    return lay_out(pass, &state);
}

void forward(const Pass *pass) {
    State state;
    lay_out(pass, &state);
    parallel(pass->openmp, pass->threads, run_pass, &state);
}
