// Sampling with keyed Gumbel noise, as `gumbel_of` in engine/sampler.py defines it.
// A bound on the noise takes no logarithm, and rules out all but a few tokens.
#pragma once

#include "maths.h"

#define DRAW_BLOCK 64
#define MOST_NOISE 22.2f  // of the least uniform number, 2^-32
#define BOUND_SLACK 1e-3f  // for rounding

typedef union {
    float value;
    int32_t bits;
} Float;

typedef struct {
    uint32_t first, second;
} NoiseKey;

static inline float uniform_of(uint32_t token, NoiseKey key) {
    uint32_t bits = ((token * 0x9E3779B9u) ^ key.first) * 0x21F0AAADu;
    bits = ((bits ^ (bits >> 16)) + key.second) * 0x735A2D97u;
    bits = (bits ^ (bits >> 15)) * 0x7FEB352Du;
    return MAX(__builtin_fabsf((float)(int32_t)bits) * 0x1p-31f, 0x1p-32f);
}

// The noise is below -log(uniform), and a float's bits, read as a number, are below its logarithm.
static inline float noise_bound(uint32_t token, NoiseKey key) {
    int32_t bits = (Float){uniform_of(token, key)}.bits;
    return (float)((127 << 23) - bits) * (float)(LN2 / (1 << 23)) + BOUND_SLACK;
}

static float noise_of(uint32_t token, NoiseKey key) {
    double uniform = MIN(uniform_of(token, key), 1 - 0x1p-24f);
    return -logarithm(-logarithm(1 - uniform));
}

static int32_t draw_token(const float *scores, int vocab, float highest, NoiseKey key) {
    if (!__builtin_isfinite(highest)) return -1;
    float best = highest - MOST_NOISE;  // the highest score beats this, whatever its noise
    int32_t winner = -1;
    for (int first = 0; first < vocab; first += DRAW_BLOCK) {
        int end = MIN(first + DRAW_BLOCK, vocab), rivals = 0;
        for (int token = first; token < end; token++) rivals += scores[token] + MOST_NOISE >= best;
        if (!rivals) continue;
        rivals = 0;
        for (int token = first; token < end; token++)
            rivals += scores[token] + noise_bound(token, key) >= best;
        for (int token = first; rivals && token < end; token++) {
            if (scores[token] + noise_bound(token, key) < best) continue;
            float value = scores[token] + noise_of(token, key);
            if (value > best || (value == best && winner < 0)) best = value, winner = token;
        }
    }
    return winner;
}

// `highest` has each row's highest score. Where that is not finite, the row's token is -1.
void draw_tokens(
    const float *scores, int rows, int vocab, const float *highest, const NoiseKey *keys,
    int32_t *tokens
) {
    for (int64_t row = 0; row < rows; row++)
        tokens[row] = draw_token(scores + row * vocab, vocab, highest[row], keys[row]);
}
