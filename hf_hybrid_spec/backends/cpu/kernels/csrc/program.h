// A model's pass as a list of operations. `structs.py` declares the same structures.
#pragma once
#include "matrix.h"
#include "sequence.h"
#include "threads.h"

// Up to TAP, an operation works on one token's row at a time. The others share out their own work.
enum {
    EMBED, SELECT, NORM, PACK, ROPE, STORE, CONVOLVE, GATHER, GATE, SWIGLU, ADD, SCALE, ROUTE,
    COMBINE, RESCORE, TAP, MATMUL, ATTEND, RECUR, SORT, EXPERTS,
};
enum { IDENTITY, SILU, GELU, SIGMOID };  // GELU is its tanh approximation

// One attention layer. The parts after those of its keys have its values.
typedef struct {
    Place keys;
    i64 heads, kv_heads, head_size;
    i64 window;    // places that a query sees, its own included; 0 for all
    double scale;  // of the scores
} Heads;

// One layer of the gated delta rule. Each of its key heads serves several of its heads.
typedef struct {
    Place updates;
    i64 heads, key_heads, key_size, value_size;
} Recurrence;

// A part of the workspace, with a row of `width` floats for each token. It starts after `offset`
// floats for each token of the pass. A negative offset stands for the pass's logits.
typedef struct {
    i64 offset, width;
} Buffer;

typedef struct {
    i64 kind;
    i64 waits;      // whether the threads meet before it
    i64 is_wanted;  // whether it runs only on the tokens whose logits are wanted
    Buffer out, in, side;  // `side` is a second input
    // A norm's gains are a matrix of one row, and PACK has the matrix that it packs for. For
    // CONVOLVE, ROUTE, ATTEND and RECUR, `data` points at a few constants in float32, or is null.
    Matrix matrix;
    union {
        struct { double scale; } scaled;          // for EMBED, ADD and SCALE
        struct { double epsilon, offset; } norm;  // Gemma's norms multiply by 1 + gain
        struct { i64 shift, next; } matmul;       // for PACK too; see `Input`, and `matmul`
        struct { i64 angle, rotated, head_size; } rope;  // each head's first `rotated` floats turn
        struct { Place place; i64 heads; } store;
        struct { Place place; i64 taps, activation; } convolve;
        struct { i64 from, size, stride, to; } gather;
        struct { i64 activation; } gate;
        struct { double alpha, limit; } swiglu;
        struct { i64 normalizes; } route;
        struct { i64 is_sorted, shift; } experts;  // whether `in` has a row for each choice
        struct { i64 column; } tap;
        Heads attend;
        Recurrence recur;
    };
} Op;

typedef struct {
    const Op *ops;
    i64 count;
    i64 buffer_floats, tap_floats;  // for each token: in the workspace, and in `hidden`
} Program;

typedef struct {
    const Segment *segments;
    i64 count, tokens;
} Batch;

typedef struct {
    const OpenMP *openmp;
    const Program *program;
    i64 first, stop;      // the range of its operations to run
    Batch all, wanted;    // `wanted` has the tail, possibly empty, of each segment of `all`
    const float *angles;  // [all.tokens, angle_floats]: for each table, cosines and then sines
    i64 angle_floats, threads;
    float *logits;        // [wanted.tokens, vocabulary]
    float *hidden;        // [all.tokens, tap_floats]
    float *workspace;
} Pass;

INLINE float *start_of(const Pass *pass, Buffer buffer) {
    return buffer.offset < 0 ? pass->logits : pass->workspace + buffer.offset * pass->all.tokens;
}

INLINE const Batch *batch_of(const Pass *pass, const Op *op) {
    return op->is_wanted ? &pass->wanted : &pass->all;
}
