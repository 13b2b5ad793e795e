// How many of each row's ranked nodes go into the pass. The cost has steps, so all are tried.
#pragma once

#include "ranking.h"

// Takes a pass that emits `tokens` and counts as `size`, if its goodput is the best so far.
static bool consider(Plan *plan, double tokens, double size) {
    int whole = (int)size;
    const double *times = plan->times + whole - 1;
    double time = times[0] + (size - whole) * (times[1] - times[0]);
    if (!(tokens / time > plan->tokens / plan->time)) return false;
    plan->tokens = tokens, plan->time = time;
    return true;
}

// Adds each row's node of this rank. A depth counts only if every row reaches it.
static double accepted_in_lockstep(Plan *plan, int rank) {
    int stride = plan->width + 1;
    for (int row = 0; row < plan->rows; row++) {
        plan->reach[row * stride + rank + 1] = 0;  // a node is no deeper than its rank + 1
        const Ranked *node = &plan->ranked[row * plan->width + rank];
        if (rank < plan->available[row])
            plan->reach[row * stride + node->depth] += node->probability;
    }
    double accepted = 0;
    for (int depth = 1; depth <= rank + 1; depth++) {
        double all = 1;
        for (int row = 0; row < plan->rows && all; row++) all *= plan->reach[row * stride + depth];
        accepted += all;
    }
    return plan->rows * accepted;
}

// Every row has the same number of slots.
static void allocate_evenly(Plan *plan, int widest) {
    int rows = plan->rows, best = 0;
    double accepted = 0;
    for (int rank = 0; rank < widest; rank++) {
        if (plan->lockstep && rows > 1) {
            accepted = accepted_in_lockstep(plan, rank);
        } else {
            for (int row = 0; row < rows; row++)
                if (rank < plan->available[row])
                    accepted += plan->ranked[row * plan->width + rank].probability;
        }
        if (consider(plan, rows + accepted, rows * (rank + 2))) best = rank + 1;
    }
    for (int row = 0; row < rows; row++) plan->taken[row] = MIN(best, plan->available[row]);
}

static bool slot_before(const void *data, int32_t a, int32_t b) {
    const Ranked *ranked = data;
    return ranked[a].probability > ranked[b].probability;
}

// Where padding is cheap: under each width, slots go to the best next node of any row.
static void allocate_ragged(Plan *plan, int widest) {
    int rows = plan->rows, count = 0, best_width = 0, best_end = 0;
    int32_t *order = plan->order, *ranks = plan->scratch;
    for (int row = 0; row < rows; row++) {
        plan->taken[row] = 0;
        for (int rank = 0; rank < plan->available[row]; rank++)
            order[count++] = row * plan->width + rank;
    }
    sort(order, count, plan->scratch, slot_before, plan->ranked);
    for (int i = 0; i < count; i++) ranks[i] = order[i] % plan->width;
    // Free padding makes a limit on the width pointless.
    for (int width = plan->padding > 0 ? 1 : widest; width <= widest; width++) {
        double accepted = 0;
        for (int i = 0, used = rows; i < count; i++) {
            if (ranks[i] >= width) continue;
            accepted += plan->ranked[order[i]].probability;
            used++;
            double size = used + MAX(plan->padding, 0) * (rows * (width + 1) - used);
            if (consider(plan, rows + accepted, size)) best_width = width, best_end = i + 1;
        }
    }
    for (int i = 0; i < best_end; i++) plan->taken[order[i] / plan->width] += ranks[i] < best_width;
}

// The most expected tokens for the time. Every row emits one, whatever it is given.
void allocate(Plan *plan) {
    int widest = 0;
    for (int row = 0; row < plan->rows; row++) widest = MAX(widest, plan->available[row]);
    plan->tokens = plan->rows, plan->time = plan->times[plan->rows - 1];
    if (plan->rows > 1 && plan->padding < 1 && !plan->lockstep) allocate_ragged(plan, widest);
    else allocate_evenly(plan, widest);
}

void replan(Forest *forest) {
    Plan *plan = forest->plan;
    for (int row = 0; row < plan->rows; row++) {
        Ranked *ranked = plan->ranked + row * plan->width;
        plan->available[row] = rank_nodes(forest, row, plan->width, forest->branches, ranked);
    }
    allocate(plan);
}
