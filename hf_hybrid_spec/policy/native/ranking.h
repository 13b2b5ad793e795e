// A tree's likeliest nodes, and a choice of nodes as a draft.
#pragma once

#include "tree.h"

#define MIN_CHANCE 0.004  // a node below this is not worth its bookkeeping, even in a free slot

static bool likelier(const Node *nodes, int32_t a, int32_t b) {
    double first = nodes[a].path_probability, second = nodes[b].path_probability;
    return first != second ? first > second : nodes[a].turn < nodes[b].turn;
}

static void heap_push(const Node *nodes, int32_t *heap, int at, int32_t node) {
    for (; at > 0 && likelier(nodes, node, heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = node;
}

// `size` is what remains.
static int32_t heap_pop(const Node *nodes, int32_t *heap, int size) {
    int32_t best = heap[0], last = heap[size];
    int at = 0;
    for (int child = 1; child < size; at = child, child = 2 * at + 1) {
        if (child + 1 < size && likelier(nodes, heap[child + 1], heap[child])) child++;
        if (likelier(nodes, last, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

// Up to `most` nodes, best first, which puts every parent before its children. Returns how many.
int rank_nodes(Forest *forest, int row, int most, bool branches, Ranked *ranked) {
    Node *nodes = forest->nodes, *node = &nodes[row];
    int count = 0, size = 0, turn = 0;
    while (count < most) {
        FOR_CHILDREN(child, forest, node) {
            child->path_probability = node->path_probability * child->conditional_probability;
            child->turn = turn++;
            if (child->path_probability >= MIN_CHANCE)
                heap_push(nodes, forest->scratch, size++, child->index);
        }
        if (!size) break;
        node = &nodes[heap_pop(nodes, forest->scratch, --size)];
        ranked[count++] = (Ranked){node->path_probability, node->index, node->depth};
        if (!branches) size = 0;
    }
    return count;
}

// Those of `chosen` that hang together from the root, depth first. The likeliest path leads: when
// it is the accepted one, the KV cache need not move. Returns how many there are, and writes
// each one's index, token, parent and source to `draft`.
int write_draft(Forest *forest, int row, const Ranked *chosen, int count, int32_t (*draft)[4]) {
    Node *nodes = forest->nodes, *root = &nodes[row];
    for (int i = 0; i < count; i++) nodes[chosen[i].node].chosen = true;
    int size = 0;
    root->turn = ROOT;
    for (Node *node = root; node;) {
        Node *best = 0;
        FOR_CHILDREN(child, forest, node)
            if (child->chosen &&
                (!best || child->conditional_probability >= best->conditional_probability))
                best = child;
        if (best) {
            int32_t *entry = draft[size];
            entry[0] = best->index, entry[1] = best->token;
            entry[2] = node->turn, entry[3] = best->hint ? best->hinter : best->source;
            best->chosen = false, best->turn = size++;
        }
        node = best ? best : node_at(forest, node->parent);
    }
    for (int i = 0; i < count; i++) nodes[chosen[i].node].chosen = false;
    return size;
}

int write_planned(Forest *forest, int row, int32_t (*draft)[4]) {
    const Plan *plan = forest->plan;
    return write_draft(forest, row, plan->ranked + row * plan->width, plan->taken[row], draft);
}
