// The likeliest tokens in each row of logits, for recycling. The engine picks its token itself.
#pragma once

#include "recycled.h"

// The best values so far, highest first; of equal ones, the first offered.
typedef struct {
    float values[TOP];
    int32_t places[TOP];
    int size, most;
} Best;

static bool has_room_for(const Best *best, float value) {
    return best->size < best->most || value > best->values[best->most - 1];
}

static void offer(Best *best, float value, int32_t place) {
    if (!has_room_for(best, value)) return;
    int at = best->size < best->most ? best->size++ : best->most - 1;
    for (; at > 0 && value > best->values[at - 1]; at--)
        best->values[at] = best->values[at - 1], best->places[at] = best->places[at - 1];
    best->values[at] = value, best->places[at] = place;
}

static Top top_of_row(const float *logits, int vocab, const float *maxima, int block, int count) {
    Best blocks = {.most = count}, tokens = {.most = count};
    Top top = NO_TOP;
    for (int i = 0; i * block < vocab; i++) {
        if (__builtin_isnan(maxima[i])) return top;
        offer(&blocks, maxima[i], i);
    }
    if (!__builtin_isfinite(blocks.values[0])) return top;
    float least = blocks.size == count ? blocks.values[count - 1] : -__builtin_inff();
    for (int i = 0; i < blocks.size && has_room_for(&tokens, blocks.values[i]); i++) {
        int first = blocks.places[i] * block, end = MIN(first + block, vocab);
        for (int token = first; token < end; token++)
            if (logits[token] >= least) offer(&tokens, logits[token], token);
    }
    double weights[TOP], total = 0;
    for (int i = 0; i < tokens.size; i++)
        total += weights[i] = exponential(MAX(tokens.values[i] - tokens.values[0], -700));
    for (int i = 0; i < tokens.size; i++)
        top.tokens[i] = tokens.places[i], top.probabilities[i] = weights[i] / total;
    return top;
}

// `maxima` holds the maximum of each `block` logits, so only `count` blocks a row are read.
// A row whose maximum is not finite has no top tokens.
void top_tokens(
    const float *logits, int rows, int vocab, const float *maxima, int block, int count, Top *tops
) {
    int64_t blocks = (vocab + block - 1) / block;
    for (int64_t row = 0; row < rows; row++)
        tops[row] = top_of_row(logits + row * vocab, vocab, maxima + row * blocks, block, count);
}
