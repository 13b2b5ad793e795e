// What Python tells the decoder. `structs.py` declares the same structures, field for field.
#pragma once
#include "attention.h"
#include "matmul.h"

typedef struct {
    const weight *weights;  // null where the architecture has no such norm
    double epsilon;
} Norm;

typedef struct {
    Linear query, key, value, output, gate, up, down;
    Norm before_attention, query_norm, key_norm, after_attention, before_mlp, after_mlp;
    double scale;  // of the attention scores
    i64 window;    // places that a query sees, its own included; 0 for all
    i64 rotary;    // which table of angles, or -1 for none
    i64 gelu;      // the tanh approximation of GELU, not SiLU
} Layer;

typedef struct {
    const Layer *layers;
    Linear embedding, head;
    Norm norm;
    i64 layer_count, hidden_size, mlp_size, heads, kv_heads, head_size;
    double embedding_scale, norm_offset;  // Gemma's norms multiply by 1 + weight
} Model;

typedef struct {
    const Segment *segments;
    i64 count, tokens;
} Batch;

typedef struct {
    const OpenMP *openmp;
    const Model *model;
    Batch all, wanted;     // `wanted` has the tail, possibly empty, of each segment of `all`
    const float *angles;   // [tables, all.tokens, 2, head size / 2] cosines and sines
    const i64 *taps;       // [tap_count] the hidden states to return
    i64 tap_count, threads;
    float *logits;         // [wanted.tokens, vocabulary]
    float *hidden;         // [all.tokens, tap_count, hidden size]
    float *workspace;
} Pass;
