// The target's likeliest tokens by context: a hash table that forgets what was written longest ago.
#pragma once

#include "maths.h"

enum { TOP = 8, PAD = -2, ROOT = -1 };

typedef struct {
    int32_t tokens[TOP];  // likeliest first, then PAD
    float probabilities[TOP];
} Top;

typedef struct {
    int32_t tokens[3];  // one to three, the nearest last, then PAD
} Key;

typedef struct {
    Key key;
    Top top;
} Record;

typedef struct {
    Record record;
    int32_t older, newer, next_in_bucket;
} Entry;

typedef struct {
    Entry *entries;  // [1 + capacity]; the first closes the ring of ages, so 0 means none
    int32_t *buckets;  // [mask + 1]
    int32_t capacity, mask, count;
} Recycled;

static const Top NO_TOP = {.tokens = {PAD, PAD, PAD, PAD, PAD, PAD, PAD, PAD}};

static Key key_of(const int32_t context[3], int length) {
    Key key = {{PAD, PAD, PAD}};
    for (int i = 0; i < length; i++) key.tokens[i] = context[3 - length + i];
    return key;
}

// The link that holds the key's entry, or the 0 that ends its bucket.
static int32_t *link_of(const Recycled *table, Key key) {
    uint64_t hash = 0;
    for (int i = 0; i < 3; i++) hash = (hash + (uint32_t)key.tokens[i]) * 0x9E3779B97F4A7C15u;
    int32_t *link = &table->buckets[hash >> 40 & table->mask];
    for (; *link; link = &table->entries[*link].next_in_bucket) {
        const int32_t *own = table->entries[*link].record.key.tokens;
        if (own[0] == key.tokens[0] && own[1] == key.tokens[1] && own[2] == key.tokens[2]) break;
    }
    return link;
}

// What followed the last `length` tokens of the context.
static const Top *recycled_after(const Recycled *table, const int32_t context[3], int length) {
    int at = table ? *link_of(table, key_of(context, length)) : 0;
    return at ? &table->entries[at].record.top : &NO_TOP;
}

void recycled_read(const Recycled *table, const int32_t context[3], int length, Top *top) {
    *top = *recycled_after(table, context, length);
}

static void leave_ring(Entry *entries, int at) {
    entries[entries[at].older].newer = entries[at].newer;
    entries[entries[at].newer].older = entries[at].older;
}

static void put(Recycled *table, Key key, const Top *top) {
    Entry *entries = table->entries;
    int at = *link_of(table, key);
    if (at) {
        leave_ring(entries, at);
    } else {
        if (table->count < table->capacity) {
            at = ++table->count;
        } else {
            at = entries[0].newer;
            leave_ring(entries, at);
            *link_of(table, entries[at].record.key) = entries[at].next_in_bucket;
        }
        entries[at].record.key = key;
        entries[at].next_in_bucket = 0;
        *link_of(table, key) = at;
    }
    entries[at].record.top = *top;
    entries[at].older = entries[0].older;
    entries[at].newer = 0;
    entries[entries[0].older].newer = at;
    entries[0].older = at;
}

void recycled_load(Recycled *table, const Record *records, int count) {
    for (int i = 0; i < count; i++) put(table, records[i].key, &records[i].top);
}

// Oldest first. `records` has room for the capacity.
int recycled_dump(const Recycled *table, Record *records) {
    int count = 0;
    for (int at = table->entries[0].newer; at; at = table->entries[at].newer)
        records[count++] = table->entries[at].record;
    return count;
}

// `numbers` holds the three tokens before a draft, then its tokens, its parents, and `count` of
// its nodes in the order to write them. `tops` is for ROOT and each of the draft's `size` nodes.
void recycled_update(
    Recycled *table, const int32_t *numbers, int size, int count, const Top *tops
) {
    const int32_t *tokens = numbers + 3, *parents = tokens + size, *nodes = parents + size;
    for (int i = 0; i < count; i++) {
        int node = nodes[i], missing = 3;
        if (node < ROOT || node >= size || tops[node - ROOT].tokens[0] == PAD) continue;
        int32_t context[3];
        for (int at = node; missing && at >= 0 && at < size; at = parents[at])
            context[--missing] = tokens[at];
        for (int j = 0; j < missing; j++) context[j] = numbers[3 - missing + j];
        for (int length = 1; length <= 3; length++)
            put(table, key_of(context, length), &tops[node - ROOT]);
    }
}
