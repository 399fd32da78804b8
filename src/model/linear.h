// y = x W^T + bias, with LoRA. Several of transformers' modules that share an input (q, k and v)
// are the parts of one product, side by side in y. A linear of experts stacks a matrix for each,
// and takes the pass's groups of rows.
#pragma once

#include "model/builder.h"
#include "model/pass.h"

enum { MOST_PARTS = 4 };

typedef struct {
    const char *name; // of the module, within the builder's scope; NULL ends a list
    int64_t outputs;
} LinearPart;

typedef struct {
    int64_t inputs;
    LinearPart parts[MOST_PARTS];
    bool bias;
    bool transposed;  // stored as [inputs, outputs], like GPT-2's Conv1D; a single part
    double deviation; // of the initial weights, if not the config's
    bool is_router;   // which only lora_target_parameters reaches
} LinearSpec;

typedef struct {
    Parameter *a, *b;
    int64_t first_output, outputs, first_rank, rank;
    float scale;
    uint64_t key; // of its dropout
} LinearAdapter;

typedef struct {
    int64_t inputs, outputs, experts; // 1 without experts
    bool transposed;
    Parameter *weight, *bias; // of the first part; the others follow
    LinearAdapter adapters[MOST_PARTS];
    int adapter_count;
    int64_t ranks, adapted_outputs; // of all its adapters
    float dropout;
} Linear;

void linear_declare(Linear *linear, Builder *builder, LinearSpec spec);
// Gives a linear of one part an adapter. Its tensors are named after `module`, and its rank and
// scale looked up by `target`.
void linear_adapt(Linear *linear, Builder *builder, const char *module, const char *target);
// Sets y [tokens, outputs], unless it is absent because only the result is needed: x A^T, which
// the backward pass takes as `narrowed`.
Tensor linear_forward(const Linear *linear, const Pass *pass, Tensor x, Tensor y);
// Whether the backward pass reads x.
bool linear_needs_input(const Linear *linear);
// Adds to the parameters' gradients, and sets d_x, or adds to it with `accumulate`.
void linear_backward(const Linear *linear, const Pass *pass, Tensor x, Tensor narrowed, Tensor d_y,
                     Tensor d_x, bool accumulate);
