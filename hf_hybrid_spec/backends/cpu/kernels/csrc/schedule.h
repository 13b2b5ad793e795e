// Shares out one layer's attention among the threads.
//
// A task is up to MAX_QUERIES queries of one segment and KV head. Where tasks are too few to keep
// the threads busy, each of their spans is a job of its own. Spans are merged in the same order
// either way.
#pragma once
#include "attention.h"
#include "program.h"

enum { MIN_TASKS_PER_THREAD = 4 };

typedef struct {
    const Heads *heads;
    const Batch *batch;
    float *queries;   // [tokens, heads, head size]
    float *out;       // the same
    float *scratch;   // [threads, 3] Sums; then [tasks, spans] Sums, where tasks are split
    // For each head, the score of a key that has no value. Most models have none.
    const float *sinks;
} Attention;

typedef struct {
    const Segment *segment;
    i64 kv_head, first, count;  // query i is head i % group of node i / group in the segment
} Task;

INLINE i64 tasks_per_head(const Heads *m, const Segment *segment) {
    return ceil_div(segment->count * (m->heads / m->kv_heads), MAX_QUERIES);
}

static i64 count_tasks(const Heads *m, const Batch *batch) {
    i64 tasks = 0;
    for (i64 i = 0; i < batch->count; i++) tasks += tasks_per_head(m, batch->segments + i);
    return tasks * m->kv_heads;
}

// Jobs in each task: 1, or the spans of the longest sequence.
static i64 count_parts(const Heads *m, const Batch *batch, i64 threads) {
    i64 parts = 1;
    if (threads == 1 || count_tasks(m, batch) >= MIN_TASKS_PER_THREAD * threads) return parts;
    for (const Segment *s = batch->segments; s < batch->segments + batch->count; s++)
        parts = max(parts, ceil_div(s->cached + s->first + s->count, SPAN));
    return parts;
}

// The size of `Attention.scratch`.
static i64 attention_floats(const Heads *m, const Batch *batch, i64 threads) {
    const i64 parts = count_parts(m, batch, threads);
    const i64 partials = parts > 1 ? count_tasks(m, batch) * parts : 0;
    return (3 * threads + partials) * sums_floats(m->head_size);
}

static Task find_task(const Attention *a, i64 index) {
    const Heads *m = a->heads;
    const Segment *segment = a->batch->segments;
    while (index >= tasks_per_head(m, segment) * m->kv_heads)
        index -= tasks_per_head(m, segment++) * m->kv_heads;
    i64 tasks = tasks_per_head(m, segment), first = index % tasks * MAX_QUERIES;
    i64 queries = segment->count * (m->heads / m->kv_heads);
    return (Task){segment, index / tasks, first, min(MAX_QUERIES, queries - first)};
}

INLINE i64 query_offset(const Heads *m, Task task, i64 lane) {
    int group = (int)m->heads / (int)m->kv_heads, query = task.first + lane;
    i64 head = task.kv_head * group + query % group;
    return ((task.segment->row + query / group) * m->heads + head) * m->head_size;
}

// Spare lanes hold zero queries, whose results nothing reads.
static Group gather_queries(const Attention *a, Task task, Lanes *queries) {
    const Heads *m = a->heads;
    const Segment *s = task.segment;
    Group g = {s, slots_of(s->stores, m->keys, task.kv_head, m->head_size),
               slots_of(s->stores, m->keys, m->kv_heads + task.kv_head, m->head_size), queries,
               .head_size = m->head_size, .vectors = ceil_div(task.count, LANES),
               .start = INT32_MAX};
    const float scale = m->scale * LOG2_E;
    for (i64 d = 0; d < g.head_size; d++) queries[d][g.vectors - 1] = 0;
    for (int lane = 0; lane < task.count; lane++) {
        i64 index = s->first + (int)(task.first + lane) / ((int)m->heads / (int)m->kv_heads);
        i64 place = s->cached + s->nodes[index].depth;
        i64 oldest = m->window ? max(0, place - m->window + 1) : 0;
        ((int32_t *)g.enter)[lane] = s->nodes[index].enter;
        ((int32_t *)g.oldest)[lane] = oldest;
        g.start = min(g.start, oldest);
        g.stop = s->cached + index + 1;
        const float *query = a->queries + query_offset(m, task, lane);
        for (i64 d = 0; d < g.head_size; d++) ((float *)queries[d])[lane] = query[d] * scale;
    }
    return g;
}

static void scatter_results(const Attention *a, Task task, Sums *sums) {
    const i64 size = a->heads->head_size;
    for (i64 lane = 0; a->sinks && lane < task.count; lane++) {
        const i64 head = query_offset(a->heads, task, lane) / size % a->heads->heads;
        const float excess = a->sinks[head] - ((float *)sums->top)[lane] / LOG2_E;
        ((float *)sums->total)[lane] += exponential(excess < 80 ? excess : 80)[0];
    }
    for (i64 v = 0; v < ceil_div(task.count, LANES); v++) {
        vec inverse = 1.0f / sums->total[v];
        for (i64 d = 0; d < size; d++) sums->values[d][v] *= inverse;
    }
    for (i64 lane = 0; lane < task.count; lane++) {
        float *out = a->out + query_offset(a->heads, task, lane);
        for (i64 d = 0; d < size; d++) out[d] = ((float *)sums->values[d])[lane];
    }
}

// `threads` is the number that the partials were sized for; the runtime may have given fewer.
static void attention(Thread thread, const Attention *a, i64 threads, Counter *jobs) {
    const i64 size = a->heads->head_size, floats = sums_floats(size);
    const i64 tasks = count_tasks(a->heads, a->batch);
    const i64 parts = count_parts(a->heads, a->batch, threads);
    float *scratch = a->scratch + thread.index * 3 * floats;
    float *all_partials = a->scratch + threads * 3 * floats;
    Sums *sums = (Sums *)(scratch + floats), *more = (Sums *)(scratch + 2 * floats);
    Group g;
    for (i64 job, gathered = -1; (job = claim(jobs)) < tasks * parts;) {
        Task task = find_task(a, job / parts);
        if (gathered != job / parts) g = gather_queries(a, task, (Lanes *)scratch);
        gathered = job / parts;
        if (parts > 1) {
            attend_span(&g, job % parts, (Sums *)(all_partials + job * floats));
            continue;
        }
        attend_span(&g, g.start / SPAN, sums);
        for (i64 span = g.start / SPAN + 1; span * SPAN < g.stop; span++) {
            attend_span(&g, span, more);
            merge_sums(sums, more, size, g.vectors);
        }
        scatter_results(a, task, sums);
    }
    if (parts == 1) return;
    barrier(thread);
    FOR_SHARE(index, thread, tasks) {
        Task task = find_task(a, index);
        float *partials = all_partials + index * parts * floats;
        for (i64 span = 1; span < parts; span++)
            merge_sums((Sums *)partials, (Sums *)(partials + span * floats), size,
                       ceil_div(task.count, LANES));
        scatter_results(a, task, (Sums *)partials);
    }
}
