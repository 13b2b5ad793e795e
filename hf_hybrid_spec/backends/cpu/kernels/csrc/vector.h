// Vectors of floats as wide as the target's registers, and loads of weights into them.
// The build defines one of FLOAT32, BFLOAT16 and FLOAT16: the dtype of every weight.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

// Loop bounds that are constant after inlining let arrays of vectors live in registers.
#define INLINE static inline __attribute__((always_inline, min_vector_width(LANES * 32)))
#define UNROLL _Pragma("clang loop unroll(full)")

// Hides a pointer's origin, so that it gets a register and a plain address: x86 splits an
// instruction with an indexed address in two.
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

typedef int64_t i64;
typedef float vec __attribute__((ext_vector_type(LANES), aligned(4)));
typedef int32_t ivec __attribute__((ext_vector_type(LANES), aligned(4)));
typedef uint32_t uvec __attribute__((ext_vector_type(LANES), aligned(2)));
typedef uint16_t shorts __attribute__((ext_vector_type(LANES), aligned(2)));
typedef float quad __attribute__((ext_vector_type(4), aligned(4)));

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE vec as_floats(uvec bits) { return __builtin_bit_cast(vec, bits); }
INLINE uvec as_bits(vec x) { return __builtin_bit_cast(uvec, x); }
INLINE vec choose(ivec mask, vec yes, vec no) {
    uvec bits = __builtin_bit_cast(uvec, mask);
    return as_floats((bits & as_bits(yes)) | (~bits & as_bits(no)));
}
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

// The first `count` floats, or a whole vector if there are more; other lanes are zero.
INLINE vec load(const float *from, i64 count) {
    if (count >= LANES) return *(const vec *)from;
    vec x = 0;
    for (i64 i = 0; i < count; i++) x[i] = from[i];
    return x;
}

INLINE void store(float *to, vec x, i64 count) {
    if (count >= LANES) *(vec *)to = x;
    else for (i64 i = 0; i < count; i++) to[i] = x[i];
}

INLINE void copy(float *to, const float *from, i64 count) {
    for (i64 i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
}

INLINE float sum_lanes(vec x) {
    float total = 0;
    UNROLL for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

#define ROUNDER 12582912.0f  // 1.5 * 2^23: adding it leaves an integer in the low mantissa bits
#define LOG2_E 1.44269504089f

INLINE vec nearest_integer(vec x) { return (x + ROUNDER) - ROUNDER; }

// 2^n for integers from -126 to 127.
INLINE vec exp2_integer(vec n) { return as_floats(as_bits(n + (ROUNDER + 127)) << 23); }

// 2^f for |f| <= 1/2, by its Taylor series: the first term left out is below 2^-27.
INLINE vec exp2_fraction(vec f) {
    vec p = 1.52527338e-5f * f + 1.54035304e-4f;
    p = p * f + 1.33335581e-3f;
    p = p * f + 9.61812911e-3f;
    p = p * f + 5.55041087e-2f;
    p = p * f + 2.40226507e-1f;
    p = p * f + 6.93147181e-1f;
    return p * f + 1.0f;
}

INLINE vec sigmoid(vec x) {
    vec power = x * -LOG2_E, bound = 64;  // beyond it the result is 0 or 1 for all purposes
    power = choose(power > bound, bound, larger(-bound, power));
    vec whole = nearest_integer(power);
    return 1.0f / (1.0f + exp2_fraction(power - whole) * exp2_integer(whole));
}

// e^x for x up to 80. What is below 2^-60 counts as zero, which keeps subnormals out of sums.
INLINE vec exponential(vec x) {
    const vec power = x * LOG2_E, whole = nearest_integer(power);
    return choose(power < -60, 0, exp2_fraction(power - whole) * exp2_integer(whole));
}

#ifdef FLOAT32
typedef float weight;
INLINE vec widen(const weight *from) { return *(const vec *)from; }
#else
typedef uint16_t weight;
INLINE vec widen(const weight *from) {
#if defined(BFLOAT16)
    return as_floats(__builtin_convertvector(*(const shorts *)from, uvec) << 16);
#elif defined(__F16C__) || defined(__aarch64__)
    typedef _Float16 halves __attribute__((ext_vector_type(LANES), aligned(2)));
    return __builtin_convertvector(*(const halves *)from, vec);
#else
    uvec bits = __builtin_convertvector(*(const shorts *)from, uvec), size = bits & 0x7fff;
    vec normal = as_floats((size << 13) + (112 << 23));  // the exponent biases differ by 112
    vec subnormal = __builtin_convertvector(size, vec) * 0x1p-24f;
    vec x = choose(size < 0x400, subnormal, normal);
    x = choose(size >= 0x7c00, as_floats(size << 13 | 0x7f800000), x);
    return as_floats(as_bits(x) | (bits & 0x8000) << 16);
#endif
}
#endif

// Like `load`, for weights.
INLINE vec load_weights(const weight *from, i64 count) {
    if (count >= LANES) return widen(from);
    weight padded[LANES] = {0};
    for (i64 i = 0; i < count; i++) padded[i] = from[i];
    return widen(padded);
}
