// The predictor's MLP, for one node. Most inputs of each layer are zero, and are skipped.
#pragma once

#include "maths.h"

enum { LANES = 4, VECTORS = 8, TILE = LANES * VECTORS };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

typedef struct {
    const float *parameters;  // by layer: weight [inputs, outputs], then bias
    const int32_t *widths;  // of the input, then of each hidden layer, a multiple of TILE
    float *values, *packed;  // scratch, each as long as the greatest width
    int32_t *places;  // likewise
    int32_t hidden_layers;
} Network;

// From the features in `values`, which it overwrites.
static float run_network(const Network *network) {
    const float *weights = network->parameters;
    float *values = network->values, *packed = network->packed;
    int32_t *places = network->places;
    for (int layer = 0;; layer++) {
        int inputs = network->widths[layer], count = 0;
        for (int i = 0; i < inputs; i++) {
            places[count] = i;
            packed[count] = values[i];
            count += values[i] > 0;  // the ReLU; no feature is negative
        }
        if (layer == network->hidden_layers) {
            float sum = weights[inputs];
            for (int i = 0; i < count; i++) sum += packed[i] * weights[places[i]];
            return sum;
        }
        int64_t outputs = network->widths[layer + 1];
        const float *bias = weights + inputs * outputs;
        for (int first = 0; first < outputs; first += TILE) {
            Vector sums[VECTORS];
            for (int v = 0; v < VECTORS; v++) sums[v] = ((const Vector *)(bias + first))[v];
            for (int i = 0; i < count; i++) {
                const Vector *row = (const Vector *)(weights + places[i] * outputs + first);
                for (int v = 0; v < VECTORS; v++) sums[v] += packed[i] * row[v];
            }
            for (int v = 0; v < VECTORS; v++) ((Vector *)(values + first))[v] = sums[v];
        }
        weights = bias + outputs;
    }
}
