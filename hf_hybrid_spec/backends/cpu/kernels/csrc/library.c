// The entry points: one linear layer, a 4-bit copy of one, one pass of a program, and the step of
// the recurrent states after it.
// Every thread runs the whole pass, takes its share of each operation, and waits at the barriers.
#include "recurrence.h"
#include "rounding.h"
#include "rows.h"

typedef struct {
    Matrix matrix;
    Input input;
    const float *x;
    float *out;
    Counter blocks;
} LinearCall;

static void run_linear(Thread thread, void *argument) {
    LinearCall *call = argument;
    const Input input = call->input;
    FOR_SHARE(t, thread, input.tokens) pack(&call->matrix, input, t, call->x + t * input.columns);
    barrier(thread);
    matmul(thread, &call->matrix, input, call->out, &call->matrix, &call->blocks);
}

// `packed` and `shift` are as in `Input`.
void linear(const OpenMP *openmp, i64 threads, const Matrix *matrix, const float *x, i64 tokens,
            i64 shift, float *packed, float *out) {
    LinearCall call = {*matrix, {packed, tokens, matrix->columns, shift}, x, out};
    parallel(openmp, threads, run_linear, &call);
}

i64 int4_bytes(i64 rows, i64 columns) {
    const i64 step_bytes = STEP * sizeof(float) + ceil_div(rows, LANES) * sizeof(Block);
    return round_up(ceil_div(columns, STEP) * step_bytes, LINE);
}

// Each expert of `from` in turn, or its one matrix. `to` has `int4_bytes` for each. `stretch` is as
// in `Rounding`, and zero past the last column.
void round_to_int4(const OpenMP *openmp, i64 threads, const Matrix *from, const float *stretch,
                   char *to) {
    const i64 rows = from->rows, columns = from->columns;
    for (i64 index = 0; index < from->experts; index++, to += int4_bytes(rows, columns)) {
        for (i64 c = 0; c < round_up(columns, STEP); c++)
            ((float *)to)[c] = c < columns ? 1 / stretch[c] : 0;
        const Matrix own = expert_of(from, index);
        Rounding rounding = {&own, {to, 0, INT4, rows, columns}, stretch};
        parallel(openmp, threads, round_matrix, &rounding);
    }
}

// The workspace holds the program's buffers, then a counter of jobs for each operation, and then
// the scratch of attention or of the experts.
INLINE i64 counters_offset(const Pass *p) { return p->program->buffer_floats * p->all.tokens; }

INLINE i64 scratch_offset(const Pass *p) {
    return counters_offset(p) + p->program->count * sizeof(Counter) / sizeof(float);
}

i64 workspace_floats(const Pass *p) {
    i64 most = 0;
    for (const Op *op = p->program->ops; op < p->program->ops + p->program->count; op++)
        if (op->kind == ATTEND)
            most = max(most, attention_floats(&op->attend, batch_of(p, op), p->threads));
        else if (op->kind == EXPERTS) most = max(most, p->threads * experts_floats(op));
    return scratch_offset(p) + most;
}

static void run_pass(Thread thread, void *argument) {
    const Pass *p = argument;
    const Op *ops = p->program->ops, *end = ops + p->stop;
    Counter *counters = (Counter *)(p->workspace + counters_offset(p));
    float *scratch = p->workspace + scratch_offset(p);
    for (const Op *op = ops + p->first, *next; op < end && batch_of(p, op)->tokens; op = next) {
        float *out = start_of(p, op->out);
        Counter *jobs = counters + (op - ops);
        next = op + 1;
        if (op->waits) barrier(thread);
        if (op->kind == MATMUL) {
            const Matrix *following = &ops[op->matmul.next].matrix;
            matmul(thread, &op->matrix, input_of(p, op, op->in), out, following, jobs);
        } else if (op->kind == ATTEND) {
            float *queries = start_of(p, op->in);
            Attention a = {&op->attend, batch_of(p, op), queries, out, scratch, op->matrix.data};
            attention(thread, &a, p->threads, jobs);
        } else if (op->kind == RECUR) {
            recur(p, op, jobs);
        } else if (op->kind == SORT) {
            const i64 tokens = batch_of(p, op)->tokens;
            if (thread.index == 0) sort_choices((Choice *)out, tokens, choices_in(op->out));
        } else if (op->kind == EXPERTS) {
            multiply_experts(thread, p, op, scratch, jobs);
        } else {
            while (next < end && !next->waits) next++;
            run_on_rows(thread, p, op, next, jobs);
        }
    }
}

void forward(const Pass *p) {
    Counter *jobs = (Counter *)(p->workspace + counters_offset(p));
    for (i64 i = p->first; i < p->stop; i++) jobs[i].taken = 0;
    parallel(p->openmp, p->threads, run_pass, (void *)p);
}

// Applies the updates in `count` slots from `first` on to the states of all the store's parts.
void keep_updates(const OpenMP *openmp, i64 threads, const Store *store, i64 parts, i64 key_size,
                  i64 value_size, i64 first, i64 count) {
    Advance call = {{{0, 0}, parts, parts, key_size, value_size}, store, first, count};
    parallel(openmp, threads, advance_states, &call);
}
