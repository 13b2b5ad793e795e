// A matrix of weights, and the input that is multiplied by it.
#pragma once
#include "vector.h"

enum {
    FLOATS,      // rows of `weight`, as a checkpoint has them
    INT4,        // the blocks of int4.h
    TRANSPOSED,  // columns of `weight`
    // dequantize.h reads the rest.
    SINGLES,          // rows of float32 in a 16-bit model, as PEFT keeps its adapters
    BNB_4BIT,         // bitsandbytes' NF4 or FP4
    BNB_4BIT_CPU,     // the same, as it repacks them on processors with AVX512-BF16
    BNB_8BIT,         // the weights of its LLM.int8
    QUANTO_INT8,
    QUANTO_INT4,
    QUANTO_INT4_CPU,  // as quanto packs a bfloat16 model for PyTorch's CPU kernel
    MATRIX_TYPES,
};
enum { SINGLE, BRAIN_HALF, HALF };  // float32, bfloat16 and float16
#if defined(BFLOAT16)
#define WEIGHT_PRECISION BRAIN_HALF
#elif defined(FLOAT16)
#define WEIGHT_PRECISION HALF
#else
#define WEIGHT_PRECISION SINGLE
#endif

// How the codes of a quantized matrix become numbers.
typedef struct {
    const void *scales, *shifts;
    i64 group;      // a row's scale can change after each so many columns
    // The rest is for bitsandbytes' 4 bits.
    i64 block;      // weights that share a scale, counted across the ends of rows; a power of 2
    i64 precision;  // that its dequantizer rounds to
    const float *levels;  // what each code stands for
    // Under double quantization the scales are codes too, with levels and scales of their own.
    const float *scale_levels, *scale_scales;
    double scale_offset;
} Scheme;

typedef struct {
    const void *data;
    const weight *bias;  // [rows], or null
    i64 type, rows, columns;
    i64 experts, stride;  // a mixture has several matrices, each this many bytes after the last
    Scheme scheme;
} Matrix;

INLINE Matrix expert_of(const Matrix *experts, i64 index) {
    Matrix own = *experts;
    own.data = (const char *)own.data + index * own.stride;
    if (own.bias) own.bias += index * own.rows;
    return own;
}

// Some tokens' activations, packed in the order that a type of matrix reads them.
//
// Weights mapped from a checkpoint seldom start on a cache line, and loads that straddle two lines
// cost a quarter of the speed. So a row of FLOATS is read from the start of its first line, with
// its last `shift` columns standing in for what lies before it, and the input is rotated to match.
typedef struct {
    float *floats;  // room for [tokens, columns rounded up to a multiple of 32]
    i64 tokens, columns, shift;
} Input;

typedef struct {
    i64 first, last;
} Rows;
