// The entry points: one linear layer, and one pass of a Llama-shaped decoder.
// Every thread runs the whole pass, takes its share of each step, and waits at the barriers.
#include "schedule.h"

typedef struct {
    const Linear *layer;
    const float *x;
    float *packed, *out;
    i64 tokens;
    Counter blocks;
} LinearCall;

static void run_linear(Thread thread, void *argument) {
    LinearCall *call = argument;
    const Input input = input_of(call->layer, 1, call->packed, call->tokens);
    FOR_SHARE(t, thread, input.tokens) pack(input, t, call->x + t * input.columns);
    barrier(thread);
    matmul(thread, call->layer, input, call->out, call->layer, &call->blocks);
}

// `packed` has room for [tokens, packed_size(columns)].
void linear(const OpenMP *openmp, i64 threads, const weight *weights, i64 rows, i64 columns,
            const float *x, i64 tokens, float *packed, float *out) {
    Linear layer = {weights, 0, rows, columns};
    parallel(openmp, threads, run_linear, &(LinearCall){&layer, x, packed, out, tokens});
}

// The steps in which threads claim jobs.
enum { QUERY, KEY, VALUE, ATTEND, OUTPUT, GATE, UP, DOWN, HEAD, COUNTERS };

// The activations of a pass. Each has a row for every token.
typedef struct {
    const Pass *pass;
    float *residual, *selected, *update, *packed, *queries, *keys, *values, *attended, *gate, *up;
    float *scratch, *partials;
    Counter jobs[COUNTERS];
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
    i64 shared = used;
    s->gate = take(p, &shared, tokens * m->mlp_size);
    s->up = take(p, &shared, tokens * m->mlp_size);
    s->queries = take(p, &used, tokens * width);
    s->attended = take(p, &used, tokens * width);
    s->keys = take(p, &used, tokens * m->kv_heads * m->head_size);
    s->values = take(p, &used, tokens * m->kv_heads * m->head_size);
    s->scratch = take(p, &used, p->threads * 3 * sums_floats(m->head_size));
    s->partials = take(p, &used, max(partials_floats(m, &p->all, p->threads),
                                     partials_floats(m, &p->wanted, p->threads)));
    return max(used, shared);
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
    // No thread is claiming now, and no counter is used twice before the next norm.
    FOR_SHARE(i, thread, COUNTERS) s->jobs[i].taken = 0;
    barrier(thread);
    return input;
}

// x += update, once it is complete. No barrier follows: `normalize` and `tap` give each thread the
// same rows.
static void add_update(Thread thread, State *s, Norm norm, float *x, i64 tokens) {
    const i64 size = s->pass->model->hidden_size;
    barrier(thread);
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
    if (parts & QUERIES)
        matmul(thread, &layer->query, input, s->queries, &layer->key, s->jobs + QUERY);
    if (parts & KEYS_AND_VALUES) {
        matmul(thread, &layer->key, input, s->keys, &layer->value, s->jobs + KEY);
        matmul(thread, &layer->value, input, s->values, &layer->output, s->jobs + VALUE);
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
    barrier(thread);
}

// gate = activation(gate) * up, for one token.
static void activate(const Layer *layer, float *gate, const float *up) {
    for (i64 i = 0, size = layer->gate.rows; i < size; i += LANES) {
        vec x = load(gate + i, size - i);
        // (1 + tanh(y)) / 2 = sigmoid(2 y)
        vec y = layer->gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
        store(gate + i, x * sigmoid(y) * load(up + i, size - i), size - i);
    }
}

// The rest of a layer's attention block, after `project`.
static void attend(Thread thread, State *s, i64 index, const Batch *batch, float *x) {
    const Model *m = s->pass->model;
    const Layer *layer = m->layers + index;
    const Input input = input_of(&layer->output, 1, s->packed, batch->tokens);
    Attention a = {m, batch, index, s->queries, s->attended, s->scratch, s->partials};
    attention(thread, &a, s->pass->threads, s->jobs + ATTEND);
    barrier(thread);
    FOR_SHARE(t, thread, input.tokens) pack(input, t, s->attended + t * input.columns);
    barrier(thread);
    matmul(thread, &layer->output, input, s->update, &layer->gate, s->jobs + OUTPUT);
    add_update(thread, s, layer->after_attention, x, batch->tokens);
}

static void mlp(Thread thread, State *s, i64 index, float *x, i64 tokens) {
    const Model *m = s->pass->model;
    const Layer *layer = m->layers + index;
    const Linear *next = index + 1 < m->layer_count ? &layer[1].query : &m->head;
    Input input = normalize(thread, s, layer->before_mlp, x, tokens, &layer->gate, 2);
    matmul(thread, &layer->gate, input, s->gate, &layer->up, s->jobs + GATE);
    matmul(thread, &layer->up, input, s->up, &layer->down, s->jobs + UP);
    barrier(thread);
    input = input_of(&layer->down, 1, s->packed, tokens);
    FOR_SHARE(t, thread, tokens) {
        activate(layer, s->gate + t * m->mlp_size, s->up + t * m->mlp_size);
        pack(input, t, s->gate + t * m->mlp_size);
    }
    barrier(thread);
    matmul(thread, &layer->down, input, s->update, next, s->jobs + DOWN);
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
        attend(thread, s, index, &p->all, s->residual);
        mlp(thread, s, index, s->residual, p->all.tokens);
        tap(thread, s, index + 1);
    }
    if (shortcut) project(thread, s, whole_layers, &p->all, s->residual, KEYS_AND_VALUES);
    if (!p->wanted.tokens) return;
    select_wanted(thread, s);
    if (shortcut) {
        project(thread, s, whole_layers, &p->wanted, s->selected, QUERIES);
        attend(thread, s, whole_layers, &p->wanted, s->selected);
        mlp(thread, s, whole_layers, s->selected, p->wanted.tokens);
    }
    const Input input = normalize(thread, s, m->norm, s->selected, p->wanted.tokens, &m->head, 1);
    matmul(thread, &m->head, input, p->logits, &m->layers->query, s->jobs + HEAD);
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
