// A stable merge sort of integers, under any order.
#pragma once

#include "maths.h"

typedef bool Before(const void *data, int32_t a, int32_t b);

// Merges the sorted items[:middle] and items[middle:count]; `scratch` has room for the second.
// It gallops, so a short run joins a long one with few comparisons.
static inline __attribute__((always_inline)) void merge(
    int32_t *items, int middle, int count, int32_t *scratch, Before *before, const void *data
) {
    int left = middle, right = count - middle;
    for (int i = 0; i < right; i++) scratch[i] = items[middle + i];
    for (; right > 0; right--) {
        int32_t item = scratch[right - 1];
        int low = 0, high = left;  // items[:low] stay before `item`, and items[high:left] go after
        for (int step = MAX(left / right, 1); low < high;) {
            int probe = low || high - step < 0 ? low + (high - low) / 2 : high - step;
            if (before(data, item, items[probe])) high = probe;
            else low = probe + 1;
        }
        for (int i = left - 1; i >= low; i--) items[i + right] = items[i];
        left = low;
        items[left + right - 1] = item;
    }
}

static inline __attribute__((always_inline)) void sort(
    int32_t *items, int count, int32_t *scratch, Before *before, const void *data
) {
    for (int64_t run = 1; run < count; run *= 2)
        for (int64_t first = 0; first + run < count; first += 2 * run)
            merge(items + first, run, MIN(2 * run, count - first), scratch, before, data);
}
