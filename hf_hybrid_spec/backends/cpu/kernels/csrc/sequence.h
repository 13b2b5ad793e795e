// One sequence in a pass: its tree of new tokens, and what its layers remember of the text.
#pragma once
#include "vector.h"

// The descendants of a node, itself included, are those with enter <= their enter < leave.
typedef struct {
    int32_t token, depth, enter, leave;
} Node;

// What all layers of one shape keep for each token. A part is one head's keys, for instance.
typedef struct {
    float *slots;         // [parts, capacity, size]
    i64 capacity, first;  // the slots before `first` have been dropped
    float *states;        // [parts, key size, value size] after the cached text, if it recurs
} Store;

// A layer's first part, and the store that has it.
typedef struct {
    i64 store, part;
} Place;

// Consecutive nodes of one sequence's tree. Node i has slot `cached + i` of each store, and place
// `cached + depth` in the text.
typedef struct {
    const Store *stores;
    const Node *nodes;  // the whole tree, with parents before their children
    i64 cached;
    i64 fork;           // above this depth the tree is a chain, with node i at depth i
    i64 first, count;   // the nodes of this segment
    i64 row;            // the first one's place among the tokens of the pass
} Segment;

// Where slot 0 of a layer's part would lie, had none been dropped.
INLINE float *slots_of(const Store *stores, Place place, i64 part, i64 size) {
    const Store *store = stores + place.store;
    return store->slots + ((place.part + part) * store->capacity - store->first) * size;
}

// Whether the path to `node` goes through `other`. A negative one stands for a cached token.
INLINE bool descends(const Segment *segment, i64 node, i64 other) {
    const Node *nodes = segment->nodes;
    return other < 0 || (nodes[other].enter <= nodes[node].enter &&
                         nodes[node].enter < nodes[other].leave);
}
