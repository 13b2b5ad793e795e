// A mixture of experts. The tokens' choices are sorted by expert, so that a pass reads each expert
// that it wakes once, and no other. Between SORT and COMBINE, activations lie in that order.
#pragma once
#include "matmul.h"
#include "program.h"

enum { MAX_EXPERTS = 1024, MAX_RUN = 96, JOBS_PER_THREAD = 4 };

// A token's row of routes has one of these for each expert that it chooses.
typedef struct {
    int32_t expert, place;  // its place is among the sorted choices of all tokens
    float weight;
    int32_t sorted_expert, sorted_token;  // of the choice that has been sorted to here
} Choice;
enum { CHOICE_FLOATS = sizeof(Choice) / sizeof(float) };

INLINE i64 choices_in(Buffer routes) { return routes.width * sizeof(float) / sizeof(Choice); }

// The likeliest experts by the softmax of one token's scores, which it overwrites. The constants,
// if any, are a factor for each expert's weight.
static void route(const Op *op, Choice *choices, float *scores) {
    const i64 experts = op->in.width, count = choices_in(op->out);
    const float *factors = op->matrix.data;
    float top = scores[0], total = 0, chosen = 0;
    for (i64 e = 1; e < experts; e++) top = scores[e] > top ? scores[e] : top;
    for (i64 e = 0; e < experts; e += LANES) {
        store(scores + e, exponential(load(scores + e, experts - e) - top), experts - e);
        total += sum_lanes(load(scores + e, experts - e));
    }
    for (i64 c = 0; c < count; c++) {
        i64 best = 0;
        float most = scores[0];
        for (i64 e = 1; e < experts; e++)
            if (scores[e] > most) best = e, most = scores[e];
        choices[c].expert = best, choices[c].weight = most;
        chosen += most, scores[best] = -1;
    }
    if (op->route.normalizes) total = chosen;
    for (Choice *own = choices; own < choices + count; own++)
        own->weight *= (factors ? factors[own->expert] : 1) / total;
}

// A counting sort, of `count` choices for each token.
static void sort_choices(Choice *choices, i64 tokens, i64 count) {
    int32_t next[MAX_EXPERTS + 1] = {0};
    for (i64 c = 0; c < tokens * count; c++) next[choices[c].expert + 1]++;
    for (i64 e = 1; e < MAX_EXPERTS; e++) next[e] += next[e - 1];
    for (i64 c = 0; c < tokens * count; c++) {
        Choice *sorted = choices + (choices[c].place = next[choices[c].expert]++);
        sorted->sorted_expert = choices[c].expert, sorted->sorted_token = c / count;
    }
}

// The weighted sum of one token's experts. `outputs` are those of all the sorted choices.
static void combine(const Op *op, float *out, const float *outputs, const Choice *choices) {
    const i64 size = op->out.width, count = choices_in(op->side);
    for (i64 i = 0; i < size; i += LANES) {
        vec sum = 0;
        for (const Choice *own = choices; own < choices + count; own++)
            sum += own->weight * load(outputs + own->place * size + i, size - i);
        store(out + i, sum, size - i);
    }
}

// Of one thread, for the packed inputs of a run.
INLINE i64 experts_floats(const Op *op) { return MAX_RUN * packed_size(op->matrix.columns); }

// A run is some sorted choices of one expert. A job is a run against some rows of that expert.
typedef struct {
    i64 run, first, stop;
    Matrix expert;
    Rows rows;
} ExpertJob;

// From an earlier job on to this one. There is none if its `first` is `total`.
static ExpertJob find_job(ExpertJob job, const Matrix *experts, const Choice *choices, i64 total,
                          i64 index, i64 parts) {
    for (; job.run < index / parts && job.first < total; job.run++)
        for (job.first = job.stop; job.stop < min(total, job.first + MAX_RUN); job.stop++)
            if (choices[job.stop].sorted_expert != choices[job.first].sorted_expert) break;
    if (job.first == total) return job;
    const i64 blocks = ceil_div(experts->rows, BLOCK_ROWS), part = index % parts;
    job.expert = expert_of(experts, choices[job.first].sorted_expert);
    job.rows = (Rows){blocks * part / parts * BLOCK_ROWS,
                      min(blocks * (part + 1) / parts * BLOCK_ROWS, experts->rows)};
    return job;
}

// Multiplies the input of each sorted choice by its expert's matrix.
static void multiply_experts(Thread thread, const Pass *p, const Op *op, float *scratch,
                             Counter *jobs) {
    const Matrix *experts = &op->matrix;
    const Choice *choices = (Choice *)start_of(p, op->side);
    const i64 total = batch_of(p, op)->tokens * choices_in(op->side);
    const i64 parts = min(ceil_div(JOBS_PER_THREAD * thread.count, choices_in(op->side)),
                          ceil_div(experts->rows, BLOCK_ROWS));
    ExpertJob job = find_job((ExpertJob){-1}, experts, choices, total, claim(jobs), parts);
    while (job.first < total) {
        // Claiming a job ahead tells what to prefetch.
        const ExpertJob next = find_job(job, experts, choices, total, claim(jobs), parts);
        const Input x = {scratch + thread.index * experts_floats(op), job.stop - job.first,
                         experts->columns, op->experts.shift};
        for (i64 c = job.first; c < job.stop; c++) {
            const i64 row = op->experts.is_sorted ? c : choices[c].sorted_token;
            pack(&job.expert, x, c - job.first, start_of(p, op->in) + row * x.columns);
        }
        float *out = start_of(p, op->out) + job.first * experts->rows;
        multiply_rows(&job.expert, job.rows, x, out, row_of(&next.expert, next.rows.first));
        job = next;
    }
}
