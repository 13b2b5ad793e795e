// A suffix array over reversed text: each place, sorted by the DEPTH tokens before it.
// Appending reorders nothing, and a context's longest matches are its neighbours in that order.
#pragma once

#include "sort.h"

enum { DEPTH = 64, END = -1, UNKNOWN = -2 };

// order[:settled] and order[settled:sorted] are two sorted runs. New places join the second,
// which is short, so that they do not move the whole of a long index.
typedef struct {
    int32_t *tokens;  // readable from -DEPTH to size + DEPTH; END follows the text
    int32_t *order, *scratch;
    int32_t start;  // the places before it are forgotten
    int32_t settled, sorted, size;
} Index;

typedef struct {
    int32_t place, length, age;
} Match;

// How many tokens are equal, going backwards from just before `a` and `b`.
static int shared_length(const int32_t *a, const int32_t *b) {
    int length = 0;
    while (length < DEPTH && a[-1 - length] == b[-1 - length]) length++;
    return length;
}

static int compare_contexts(const int32_t *a, const int32_t *b) {
    int length = shared_length(a, b);
    if (length == DEPTH) return 0;
    return (uint32_t)a[-1 - length] < (uint32_t)b[-1 - length] ? -1 : 1;
}

static bool place_before(const void *data, int32_t a, int32_t b) {
    const int32_t *tokens = data;
    int sign = compare_contexts(tokens + a, tokens + b);
    return sign ? sign < 0 : a < b;
}

void index_sort(Index *index) {
    int32_t *order = index->order, *scratch = index->scratch, *tokens = index->tokens;
    int settled = index->settled, sorted = index->sorted, size = index->size;
    if (sorted == size) return;
    for (int place = sorted; place < size; place++) order[place] = place;
    sort(order + sorted, size - sorted, scratch, place_before, tokens);
    merge(order + settled, sorted - settled, size - settled, scratch, place_before, tokens);
    if (size - settled > 64 + settled / 32) {
        merge(order, settled, size, scratch, place_before, tokens);
        index->settled = size;
    }
    index->sorted = size;
}

// Takes over the order of an index whose tokens from `first` on are those of `index`.
void index_inherit(Index *index, const Index *old, int first) {
    int kept = 0;
    for (int rank = 0; rank < old->sorted; rank++) {
        int place = old->order[rank] - first;
        if (place >= 0 && place < index->size) index->order[kept++] = place;
        if (rank < old->settled) index->settled = kept;
    }
    index->sorted = kept;
}

// The first rank from `low` to `high` whose context sorts after the one that ends at `end`.
static int rank_after(const Index *index, int low, int high, const int32_t *end) {
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (compare_contexts(end, index->tokens + index->order[middle]) < 0) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Keeps the `limit` best, longest and then newest first. Returns how many there are.
static int keep_match(Match *found, int count, int limit, Match match) {
    int at = count;
    for (; at > 0; at--) {
        Match other = found[at - 1];
        if (other.length != match.length ? other.length > match.length : other.age < match.age)
            break;
        if (at < limit) found[at] = other;
    }
    if (at < limit) found[at] = match;
    return MIN(count + 1, limit);
}

// The longest matches that have a continuation, among `limit` neighbours on each side.
int index_matches(Index *index, const int32_t *context, int length, int limit, Match *found) {
    index_sort(index);
    int32_t tail[DEPTH], *end = tail + DEPTH, *order = index->order, *tokens = index->tokens;
    for (int back = 1; back <= DEPTH; back++)
        end[-back] = back <= length ? context[length - back] : UNKNOWN;
    int bounds[] = {0, index->settled, index->sorted}, ranks[2], count = 0;
    for (int run = 0; run < 2; run++)
        ranks[run] = rank_after(index, bounds[run], bounds[run + 1], end);
    for (int step = -1; step <= 1; step += 2) {
        int at[] = {ranks[0] - (step < 0), ranks[1] - (step < 0)};
        for (int seen = 0; seen < limit;) {
            bool first = at[0] >= 0 && at[0] < bounds[1];
            bool second = at[1] >= bounds[1] && at[1] < bounds[2];
            if (!first && !second) break;
            if (first && second)
                first = place_before(tokens, order[at[0]], order[at[1]]) == (step > 0);
            int place = order[at[!first]], shared = shared_length(end, tokens + place);
            at[!first] += step;
            if (!shared) break;
            if (place < index->start) continue;
            seen++;
            if (tokens[place] != END)
                count = keep_match(found, count, limit, (Match){place, shared, bounds[2] - place});
        }
    }
    return count;
}
