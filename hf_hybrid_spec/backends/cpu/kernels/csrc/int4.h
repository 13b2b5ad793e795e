// The matmul of the target's 4-bit copy, on activations rounded to 8 bits. It only drafts.
//
// A matrix is a factor for each column of its input, and then [groups of LANES rows, steps] blocks.
// Each lane has a row of its own, so no sum crosses lanes and a thread reads in address order.
#pragma once
#include "matrix.h"
#include "tile.h"

// STEP columns of LANES rows, at 4.5 bits a weight. A weight is `scale * (nibble - zero)`.
typedef struct {
    // Byte i of a lane of vector v has column 4 v + i in its low half, and 16 + 4 v + i above.
    uvec nibbles[4];
    // The scale's 5 bits of exponent and 5 of mantissa, then 6 bits for the zero, in quarters.
    shorts grid;
} Block;

// STEP columns of one token's input, which are `scale * values`. They lie as [steps, tokens].
typedef struct {
    int32_t values[STEP / 4];  // four signed bytes each
    float scale, sum;          // the sum is that of the values
} RoundedStep;

enum { INT4_TILE_TOKENS = REGISTERS == 32 ? 8 : 5, INT4_STREAMS = 4 };
#define LEAST_SCALE_BITS (103 << 23)  // those of 2^-24

INLINE vec scale_of(uvec grid) { return as_floats(((grid & 0xffc0) << 12) + LEAST_SCALE_BITS); }
INLINE vec zero_of(uvec grid) { return __builtin_convertvector((ivec)(grid & 63), vec) * 0.25f; }

// The group that holds this row.
INLINE Block *group_of(const Matrix *matrix, i64 row) {
    const i64 steps = ceil_div(matrix->columns, STEP);
    return (Block *)((float *)matrix->data + steps * STEP) + row / LANES * steps;
}

// `add_products` adds, in each lane, four nibbles times the four signed bytes of `*x`. Processors
// without a dot product keep two 16-bit sums in a lane, which a block cannot overflow.
#if defined(__AVX512VNNI__)
typedef ivec Products;
INLINE Products add_products(Products sum, uvec nibbles, const int32_t *x) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(nibbles), "m"(*x));
    return sum;
}
INLINE ivec total_of(Products sum) { return sum; }
#elif defined(__ARM_FEATURE_DOTPROD)
typedef ivec Products;
INLINE Products add_products(Products sum, uvec nibbles, const int32_t *x) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(nibbles), "w"((ivec)*x));
    return sum;
}
INLINE ivec total_of(Products sum) { return sum; }
#elif defined(__AVX2__)
typedef int16_t Products __attribute__((ext_vector_type(2 * LANES)));
INLINE Products add_products(Products sum, uvec nibbles, const int32_t *x) {
    Products pairs;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(nibbles), "v"((ivec)*x));
    sum += pairs;
    __asm__("" : "+v"(sum));  // or the compiler reorders the additions, and runs out of registers
    return sum;
}
INLINE ivec total_of(Products sum) {
    ivec total;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(total) : "v"(sum), "v"((Products)1));
    return total;
}
#else
typedef int16_t Products __attribute__((ext_vector_type(2 * LANES)));
INLINE Products add_products(Products sum, uvec nibbles, const int32_t *x) {
    const Products w = __builtin_bit_cast(Products, nibbles);
    const Products bytes = __builtin_bit_cast(Products, (ivec)*x);
    return sum + (w & 15) * (bytes << 8 >> 8) + (w >> 8) * (bytes >> 8);
}
INLINE ivec total_of(Products sum) {
    const ivec pairs = __builtin_bit_cast(ivec, sum);
    return (pairs << 16 >> 16) + (pairs >> 16);
}
#endif

static void pack_int4(const Matrix *matrix, Input x, i64 token, const float *from) {
    typedef int8_t bytes __attribute__((ext_vector_type(LANES), aligned(1)));
    const vec *factors = matrix->data;
    RoundedStep *to = (RoundedStep *)x.floats + token;
    for (i64 column = 0; column < x.columns; column += STEP, to += x.tokens) {
        vec parts[STEP / LANES], sizes = 1e-30f;
        UNROLL for (int v = 0; v < STEP / LANES; v++) {
            const i64 start = column + v * LANES;
            parts[v] = load(from + start, x.columns - start) * *factors++;
            sizes = larger(larger(parts[v], -parts[v]), sizes);
        }
        // Positive floats compare as their bits do.
        const float largest = __builtin_bit_cast(float, __builtin_reduce_max(as_bits(sizes)));
        ivec sums = 0;
        UNROLL for (int v = 0; v < STEP / LANES; v++) {
            const vec rounded = parts[v] * (127 / largest) + ROUNDER;
            const ivec values = (ivec)(as_bits(rounded) - as_bits(ROUNDER));
            ((bytes *)to->values)[v] = __builtin_convertvector(values, bytes);
            sums += values;
        }
        to->scale = largest / 127, to->sum = __builtin_reduce_add(sums);
    }
}

// One group of rows against a tile of tokens.
typedef struct {
    const Block *blocks;
    const RoundedStep *x;
    i64 steps, x_stride;
    const char *ahead;  // this tile's part of the next group, which it prefetches
    i64 ahead_stride;   // the bytes of that for each step
    vec sums[INT4_TILE_TOKENS];
} Int4Tile;

INLINE void multiply_tile(Int4Tile *tile, const int tokens) {
    vec sums[INT4_TILE_TOKENS] = {0};
    const RoundedStep *x = tile->x;
    const i64 stream_steps = ceil_div(tile->steps, INT4_STREAMS);
    for (uint64_t step = 0; step < tile->steps; step++, x += tile->x_stride) {
        // One core draws more from memory in several streams than in one.
        const i64 turn = step % INT4_STREAMS * stream_steps + step / INT4_STREAMS;
        UNROLL for (size_t byte = 0; byte < sizeof(Block); byte += LINE)
            __builtin_prefetch(tile->ahead + turn * tile->ahead_stride + byte, 0, 2);
        const Block *block = tile->blocks + step;
        Products products[INT4_TILE_TOKENS] = {0};
        UNROLL for (int v = 0; v < 4; v++) {
            const uvec low = block->nibbles[v] & 0x0f0f0f0f;
            const uvec high = block->nibbles[v] >> 4 & 0x0f0f0f0f;
            UNROLL for (int t = 0; t < tokens; t++) {
                products[t] = add_products(products[t], low, x[t].values + v);
                products[t] = add_products(products[t], high, x[t].values + 4 + v);
            }
        }
        const uvec grid = __builtin_convertvector(block->grid, uvec);
        const vec scale = scale_of(grid), zero = zero_of(grid);
        UNROLL for (int t = 0; t < tokens; t++) {
            const vec dot = __builtin_convertvector(total_of(products[t]), vec) - zero * x[t].sum;
            sums[t] += dot * (scale * x[t].scale);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) tile->sums[t] = sums[t];
}

// These rows of out [tokens, rows], from the start of a group. It ends by prefetching `following`.
static void multiply_int4(const Matrix *matrix, Rows rows, Input x, float *out,
                          const void *following) {
    const i64 steps = ceil_div(x.columns, STEP), tiles = ceil_div(x.tokens, INT4_TILE_TOKENS);
    Int4Tile tile;
    tile.steps = steps, tile.x_stride = x.tokens, tile.ahead_stride = sizeof(Block) / tiles;
    for (i64 row = rows.first; row < rows.last; row += LANES) {
        tile.blocks = group_of(matrix, row);
        tile.ahead = row + LANES < rows.last ? tile.blocks + steps : following;
        for (i64 turn = 0; turn < tiles; turn++, tile.ahead += steps * tile.ahead_stride) {
            const i64 first = x.tokens * turn / tiles;
            const i64 tokens = x.tokens * (turn + 1) / tiles - first;
            tile.x = (const RoundedStep *)x.floats + first;
            UNROLL for (int count = 1; count <= INT4_TILE_TOKENS; count++)
                if (tokens == count) multiply_tile(&tile, count);
            for (i64 t = 0; t < tokens; t++)
                store(out + (first + t) * matrix->rows + row, tile.sums[t], rows.last - row);
        }
    }
}
