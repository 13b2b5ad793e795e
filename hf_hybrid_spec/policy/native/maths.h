// What would come from the C library. `exponential` and `logarithm` are good to about 1e-12.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LN2 0.6931471805599453

typedef union {
    double value;
    uint64_t bits;
} Double;

// For positive x.
static double logarithm(double x) {
    // x = 2^exponent * m, with m between sqrt(1/2) and sqrt(2)
    Double m = {x};
    int64_t exponent = (int64_t)(m.bits - (Double){0.7071067811865476}.bits) >> 52;
    m.bits -= (uint64_t)exponent << 52;
    double s = (m.value - 1) / (m.value + 1), series = 0;  // log m = 2 atanh s
#pragma unroll
    for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 1.0 / odd;
    return exponent * LN2 + 2 * s * series;
}

// For x between -700 and 700.
static double exponential(double x) {
    int64_t exponent = (int64_t)(x / LN2 + (x < 0 ? -0.5 : 0.5));
    double rest = x - exponent * LN2, series = 1;
#pragma unroll
    for (int n = 10; n > 0; n--) series = 1 + series * (rest * (1.0 / n));
    return series * (Double){.bits = (uint64_t)(exponent + 1023) << 52}.value;
}

// NaN gives 0, so a predictor that overflows drafts nothing.
static double sigmoid(double logit) {
    return logit > -40 ? 1 / (1 + exponential(-MIN(logit, 40))) : 0;
}
