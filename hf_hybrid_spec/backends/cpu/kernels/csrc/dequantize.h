// Reads other libraries' quantized weights where they lie, and widens them to float32.
//
// Each type gives, bit for bit, the numbers of its library's own dequantizer. That includes the
// rounding to 16 bits, where the dequantizer's result has a 16-bit dtype.
#pragma once
#include "matrix.h"
#include "tile.h"
#ifdef __aarch64__
#include <arm_neon.h>
#endif

enum {
    LEVELS = 16,                           // that four bits tell apart
    BNB_CPU_ROWS = 32,                     // that bitsandbytes interleaves, two columns at a time
    TORCH_ROWS = LANES == 16 ? 64 : 32,    // that PyTorch interleaves, one column at a time
    NESTED_BLOCK = 256,                    // scales that share a scale, under double quantization
};

typedef uint8_t bytes __attribute__((ext_vector_type(LANES), aligned(1)));
typedef int8_t signed_bytes __attribute__((ext_vector_type(LANES), aligned(1)));
typedef struct {
    vec parts[LEVELS / LANES];
} Table;

// The columns that one vector of weights covers. Where that is less than LANES, it has more rows.
INLINE i64 span_of(i64 type) {
    return type == BNB_4BIT_CPU ? 2 : type == QUANTO_INT4_CPU ? 1 : LANES;
}

// The rows of a tile, which is TILE_ROWS vectors.
INLINE i64 height_of(i64 type) { return TILE_ROWS * LANES / span_of(type); }

// How many bytes the address of a row's weights advances in a step of columns.
INLINE i64 step_bytes(i64 type) {
    if (type == BNB_4BIT_CPU) return STEP * BNB_CPU_ROWS / 2;
    if (type == QUANTO_INT4_CPU) return STEP * TORCH_ROWS / 2;
    return type == SINGLES ? STEP * sizeof(float) : type == BNB_4BIT ? STEP / 2 : STEP;
}

// Where a row starts, or the rows that are interleaved with it.
INLINE const uint8_t *bytes_of_row(i64 type, const Matrix *matrix, i64 row) {
    if (type == BNB_4BIT_CPU) row /= BNB_CPU_ROWS;
    if (type == QUANTO_INT4_CPU) row /= TORCH_ROWS;
    if (type == QUANTO_INT4 && row >= matrix->rows / 2) row -= matrix->rows / 2;
    return (const uint8_t *)matrix->data + row * (matrix->columns * step_bytes(type) / STEP);
}

INLINE uvec load_bytes(const uint8_t *from) {
    uvec wide = __builtin_convertvector(*(const bytes *)from, uvec);
#ifdef __x86_64__
    __asm__("" : "+v"(wide));  // or the compiler shifts and masks the bytes, and widens them twice
#endif
    return wide;
}

INLINE uvec lane_numbers(void) {
    uvec numbers;
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// The entries that the lowest four bits of each lane name.
INLINE vec look_up(const Table *table, uvec codes) {
#if LANES == 16
    return __builtin_ia32_permvarsf512(table->parts[0], (ivec)codes);
#elif LANES == 8
    return __builtin_ia32_blendvps256(__builtin_ia32_permvarsf256(table->parts[0], (ivec)codes),
                                      __builtin_ia32_permvarsf256(table->parts[1], (ivec)codes),
                                      as_floats(codes << 28));
#elif defined(__aarch64__)
    const uvec places = (codes & 15) * 0x04040404 + 0x03020100;  // of each float's four bytes
    return (vec)vqtbl4q_u8(__builtin_bit_cast(uint8x16x4_t, *table), (uint8x16_t)places);
#else
    vec x;
    UNROLL for (int i = 0; i < LANES; i++) x[i] = ((const float *)table)[codes[i] & 15];
    return x;
#endif
}

// To the nearest number of a narrower dtype, with ties to even. Adding a far larger number pushes
// the surplus bits out of the float, and subtracting it again is exact.
INLINE vec round_to(i64 precision, vec x) {
    if (precision == SINGLE) return x;
    if (precision == BRAIN_HALF) {
        const vec rounded = x * 65535.0f;  // a statement of its own, so that it is not fused
        return x * 65536.0f - rounded;
    }
    // A power of two, at most |x|. Float16's subnormals are evenly spaced.
    const vec power = larger(as_floats(as_bits(x) & 0x7f800000), 0x1p-14f);
    return (x + power * 0x1.8p13f) - power * 0x1.8p13f;
}

// Rounded to the weights' dtype. A bfloat16 scale times the factors of `round_to` is exact, so
// those products are made only once for a group.
INLINE vec rounded_product(vec codes, vec scale) {
    if (WEIGHT_PRECISION != BRAIN_HALF) return round_to(WEIGHT_PRECISION, codes * scale);
    const vec rounded = codes * (scale * 65535.0f);
    return codes * (scale * 65536.0f) - rounded;
}

// quanto computes in the dtype of its scales, so it rounds twice.
INLINE vec quanto_affine(vec codes, vec scale, vec shift) {
    return round_to(WEIGHT_PRECISION, rounded_product(codes, scale) - shift);
}

// AVX2 has no look-up among 16 floats, and the two among 8 that stand in for it are slow on AMD's
// processors. But it looks up 32 bytes at once, and a bfloat16 is two bytes.
#if LANES == 8
typedef char byte_vec __attribute__((vector_size(32)));
typedef uint16_t short_vec __attribute__((vector_size(32)));
#define TWICE(...) __VA_ARGS__, __VA_ARGS__
#define FOUR(first, step) first, first + step, first + 2 * step, first + 3 * step
#define WIDENED(first) first, -1, first + 1, -1, first + 2, -1, first + 3, -1
#define PAIR(place) place, place + 32
#define MIXED(first) PAIR(first), PAIR(first + 1), PAIR(first + 2), PAIR(first + 3)
#define UNPACKED(first) MIXED(first), MIXED(first + 4), MIXED(first + 16), MIXED(first + 20)

// From 16 floats that are bfloat16s, a part with their low bytes and one with their high bytes.
INLINE Table as_byte_tables(Table table) {
    const byte_vec pairs = (byte_vec)(as_bits(table.parts[0]) >> 16 | as_bits(table.parts[1]));
    const byte_vec places = {TWICE(FOUR(0, 4), FOUR(2, 4), FOUR(1, 4), FOUR(3, 4))};
    const vec sorted = (vec)__builtin_ia32_pshufb256(pairs, places);
    return (Table){{__builtin_shufflevector(sorted, sorted, TWICE(0, 4, 1, 5)),
                    __builtin_shufflevector(sorted, sorted, TWICE(2, 6, 3, 7))}};
}

// One part of a step of BNB_4BIT. The compiler shares all but the last line among the parts.
INLINE vec look_up_bytes(const Table *table, const uint8_t *step, i64 part) {
    quad packed;
    __builtin_memcpy_inline(&packed, step, sizeof packed);  // bytes may lie at any address
    const byte_vec both = (byte_vec)__builtin_shufflevector(packed, packed, TWICE(0, 1, 2, 3));
    const byte_vec places = {WIDENED(0), WIDENED(8), WIDENED(4), WIDENED(12)};
    const short_vec wide = (short_vec)__builtin_ia32_pshufb256(both, places);
    // The product puts a byte's low nibble above its high one, and the shift gives each a byte.
    const byte_vec codes = (byte_vec)(wide * 0x1001 >> 4);
    const byte_vec low = __builtin_ia32_pshufb256((byte_vec)table->parts[0], codes);
    const byte_vec high = __builtin_ia32_pshufb256((byte_vec)table->parts[1], codes);
    const uvec pairs = part < 2 ? (uvec)__builtin_shufflevector(low, high, UNPACKED(0))
                                : (uvec)__builtin_shufflevector(low, high, UNPACKED(8));
    return as_floats(part % 2 ? pairs & 0xffff0000 : pairs << 16);
}
#endif

// What the vectors of one tile need, within one group of columns.
typedef struct {
    i64 row[TILE_ROWS];  // each vector's first
    const uint8_t *from[TILE_ROWS];  // the next step of its weights
    const float *coming[TILE_ROWS];  // for BNB_4BIT, the scale of its next group
    vec scale[TILE_ROWS], shift[TILE_ROWS];
    Table table[TILE_ROWS];
} Reader;

// A tile that reaches past the last row repeats that row.
INLINE void open_tile(const int type, Reader *reader, const Matrix *matrix, i64 row, i64 column) {
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        const bool is_interleaved = span_of(type) < LANES;
        const i64 own = row + r * LANES / span_of(type);
        reader->row[r] = is_interleaved ? own : min(own, matrix->rows - 1);
        // Where a tile is within one set of interleaved rows, its vectors share an address.
        reader->from[r] = bytes_of_row(type, matrix, is_interleaved ? row : reader->row[r]) +
                          column / STEP * step_bytes(type);
    }
}

// The scales of `count` groups of columns in a row. Working them out between the multiplications
// would take as long as those do.
static void bnb_scales(const Matrix *matrix, i64 row, i64 group, i64 count, float *restrict to) {
    const Scheme own = matrix->scheme;
    const uint8_t *codes = own.scales;
    const uint64_t shift = __builtin_ctzll(own.block);
    const uint64_t start = row * matrix->columns + group * own.group;
    const uint64_t first = start >> shift, last = (start + (count - 1) * own.group) >> shift;
    const float offset = own.scale_offset;
    i64 i = 0;
    if (own.scale_levels && own.group == own.block && first / NESTED_BLOCK == last / NESTED_BLOCK)
        for (; i + LANES <= count; i += LANES) {  // the usual case, a vector at a time
            vec levels;
            UNROLL for (int j = 0; j < LANES; j++)
                levels[j] = own.scale_levels[codes[first + i + j]];
            const vec products = levels * own.scale_scales[first / NESTED_BLOCK];
            *(vec *)(to + i) = products + offset;
        }
    for (; i < count; i++) {
        const uint64_t block = (start + i * own.group) >> shift;
        if (!own.scale_levels) {
            to[i] = ((const float *)own.scales)[block];
            continue;
        }
        const float level = own.scale_levels[codes[block]];
        const float product = level * own.scale_scales[block / NESTED_BLOCK];
        to[i] = product + offset;
    }
}

// Reads the scales of a tile's vector `r`, for the group of columns with this number.
INLINE void read_scales(const int type, Reader *reader, const Matrix *matrix, int r, i64 group,
                        i64 groups, i64 precision) {
    const Scheme *scheme = &matrix->scheme;
    const Table *levels = (const Table *)scheme->levels;
    const weight *scales = scheme->scales, *shifts = scheme->shifts;
    const i64 row = reader->row[r];
    if (type == BNB_4BIT) {
        const float scale = *reader->coming[r]++;
        UNROLL for (int i = 0; i < LEVELS / LANES; i++)
            reader->table[r].parts[i] = round_to(precision, levels->parts[i] * scale);
#if LANES == 8
        if (precision == BRAIN_HALF) reader->table[r] = as_byte_tables(reader->table[r]);
#endif
    } else if (type == BNB_4BIT_CPU) {  // the scales are bfloat16, as [groups, rows]
        const uint16_t *own = (const uint16_t *)scheme->scales + group * matrix->rows + row;
        __builtin_prefetch(own + BNB_CPU_ROWS, 0, 2);
        uvec bits;
        UNROLL for (int i = 0; i < LANES; i++) bits[i] = own[i / 2];
        reader->scale[r] = as_floats(bits << 16);
        reader->table[0] = *levels;
    } else if (type == BNB_8BIT) {
        reader->scale[r] = ((const float *)scheme->scales)[row];
    } else if (type == QUANTO_INT8) {
        reader->scale[r] = load_weights(scales + row, 1)[0];
    } else if (type == QUANTO_INT4) {
        const float scale = load_weights(scales + row * groups + group, 1)[0];
        const float shift = load_weights(shifts + row * groups + group, 1)[0];
        UNROLL for (int i = 0; i < LEVELS / LANES; i++) {
            const vec codes = __builtin_convertvector(lane_numbers() + i * LANES, vec);
            reader->table[r].parts[i] = quanto_affine(codes, scale, shift);
        }
    } else if (type == QUANTO_INT4_CPU) {  // [groups, rows] pairs: a scale, and the value of code 8
        const uint32_t *own = (const uint32_t *)scheme->scales + group * matrix->rows + row;
        __builtin_prefetch(own + TORCH_ROWS, 0, 2);
        const uvec pairs = *(const uvec *)own;
        reader->scale[r] = as_floats(pairs << 16);
        const vec middle = as_floats(pairs & 0xffff0000);
        reader->shift[r] = round_to(BRAIN_HALF, 8 * reader->scale[r] - middle);
    }
}

// Of `count` interleaved codes, the first half is in the low nibbles, and the second in the high.
INLINE uvec interleaved_codes(const uint8_t *from, i64 count, i64 tile_start, int r) {
    const i64 place = (count == TILE_ROWS * LANES ? 0 : tile_start % count) + r * LANES;
    return load_bytes(from + place % (count / 2)) >> (uint32_t)(place / (count / 2) * 4);
}

// Vector `r` of a tile, in one part of a step. `left` columns remain from the start of the step.
INLINE vec dequantize(const int type, const Reader *reader, const Matrix *matrix, int r, i64 part,
                      i64 left, i64 precision) {
    const uint8_t *from = reader->from[r] + part * step_bytes(type) * span_of(type) / STEP;
    if (type == SINGLES) return load((const float *)from, left - part * LANES);
    if (type == BNB_4BIT) {  // a pair of parts has the even columns, and then the odd ones
#if LANES == 8
        if (precision == BRAIN_HALF) return look_up_bytes(&reader->table[r], reader->from[r], part);
#endif
        const uvec both = load_bytes(reader->from[r] + part / 2 * LANES);
        return look_up(&reader->table[r], part % 2 ? both : both >> 4);
    }
    if (type == BNB_4BIT_CPU) {
        const uvec codes = interleaved_codes(from, 2 * BNB_CPU_ROWS, 2 * reader->row[0], r);
        return round_to(precision, look_up(&reader->table[0], codes) * reader->scale[r]);
    }
    if (type == QUANTO_INT4) {  // the second half of the rows is in the high nibbles
        const uint32_t nibble = reader->row[r] >= matrix->rows / 2 ? 4 : 0;
        return look_up(&reader->table[r], load_bytes(from) >> nibble);
    }
    if (type == QUANTO_INT4_CPU) {
#if LANES == 4  // without AVX, PyTorch puts neighbouring rows in a byte
        const uint16_t four = *(const uint16_t *)(from + reader->row[r] % TORCH_ROWS / 2);
        const uvec codes = (uvec)four >> 4 * lane_numbers();
#else
        const uvec codes = interleaved_codes(from, TORCH_ROWS, reader->row[0], r);
#endif
        const vec numbers = __builtin_convertvector((ivec)(codes & 15), vec);
        return quanto_affine(numbers, reader->scale[r], reader->shift[r]);
    }
    const vec codes = __builtin_convertvector(*(const signed_bytes *)from, vec);
    if (type == BNB_8BIT) return codes * reader->scale[r] * (1 / 127.0f);
    return rounded_product(codes, reader->scale[r]);
}
