// y = x W^T + bias, with LoRA. Several of transformers' modules that share an input (q, k and v)
// are the parts of one product, side by side in y. A linear of experts stacks a matrix for each,
// and takes the pass's groups of rows.
//
// Tensor parallelism cuts either its outputs or its inputs. With cut inputs, y is this rank's term
// of a sum; with cut outputs, d_x is.
#pragma once

#include "model/builder.h"
#include "model/pass.h"

enum { MOST_PARTS = MOST_TERMS };

typedef struct {
    const char *name; // of the module, within the builder's scope; NULL ends a list
    int64_t outputs;
    Cut cut;
} LinearPart;

typedef struct {
    int64_t inputs;
    LinearPart parts[MOST_PARTS];
    bool bias;
    bool transposed;  // stored as [inputs, outputs], like GPT-2's Conv1D; a single part
    double deviation; // of the initial weights, if not the config's
    bool is_router;   // which only lora_target_parameters reaches
    Cut input_cut;
    int64_t experts; // 0 for none
} LinearSpec;

typedef struct {
    Parameter *a, *b;
    int64_t first_output, outputs, first_rank, rank;
    float scale;
    uint64_t key; // of its dropout
} LinearAdapter;

// Its sizes are those of this rank's share.
typedef struct {
    int64_t inputs, outputs, experts; // 1 without experts
    int64_t first_input;
    bool transposed;
    Parameter *weight, *bias; // of the first part; the others follow
    LinearAdapter adapters[MOST_PARTS];
    int adapter_count;
    int64_t ranks, adapted_outputs; // of all its adapters
    float dropout;
} Linear;

void linear_declare(Linear *linear, Builder *builder, LinearSpec spec);
// For a linear of one part, whose weights the caller declares.
Linear linear_shell(const Builder *builder, LinearSpec spec);
// Gives it an adapter. Its tensors are named after `module`, and its rank and scale looked up by
// the part's name.
void linear_adapt(Linear *linear, Builder *builder, LinearSpec spec, const char *module);
// Sets y [tokens, outputs], unless it is absent because only the result is needed: x A^T, which
// the backward pass takes as `narrowed`.
Tensor linear_forward(const Linear *linear, const Pass *pass, Tensor x, Tensor y);
// Whether the backward pass reads x.
bool linear_needs_input(const Linear *linear);
// Adds to the parameters' gradients, and sets the optional d_x, or adds to it with `accumulate`.
void linear_backward(const Linear *linear, const Pass *pass, Tensor x, Tensor narrowed, Tensor d_y,
                     Tensor d_x, bool accumulate);
