// A decoder-only language model: an embedding, blocks of layers on an f32 residual stream, a head.
#pragma once

#include "model/layer.h"

enum { BLOCK_LAYERS = 2, EMBEDDING_UNIT = 0, HEAD_UNIT = 1, FIRST_BLOCK_UNIT = 2 };

typedef struct {
    Norm norm;
    Layer *layer;
} Branch;

typedef struct {
    const ModelSource *source;
    const ModelConfig *config;
    NumberType type; // of the products
    ParameterStore store;
    Parameter *embedding, *position_embedding, *head; // a tied head is the embedding
    Norm head_norm;
    Branch *branches; // BLOCK_LAYERS a block
    int64_t branch_count;
    Tensor rotary;
    int64_t sparse_layers;
    AdapterTargets adapter_targets;
} Model;

// Declares the layers and parameters; takes no device memory. The source must outlive the model.
Model *model_create(const ModelSource *source, NumberType type, bool trains, Error *error);
// Takes the parameters' memory, and tables for samples of up to `positions` tokens.
void model_lay_out(Model *model, Device *device, int64_t positions);
void model_free(Model *model);

// What a forward pass leaves for its backward pass, or for the next token.
typedef struct {
    Tensor *inputs; // for each branch
    void **states;
    int64_t count;
} Tape;

void tape_create(Tape *tape, const Model *model);
void tape_reserve_cache(Tape *tape, const Model *model, Device *device, int64_t tokens);
void tape_free(Tape *tape);

// Returns the residual stream after the last block, f32 [tokens, hidden].
Tensor model_forward(Model *model, const Pass *pass, Tape *tape);
// Adds to the parameters' gradients. Uses up d_hidden and the tape.
void model_backward(Model *model, const Pass *pass, Tape *tape, Tensor d_hidden);

typedef struct {
    Tensor hidden;
    Tensor losses;            // f32 [labels,1], set
    Tensor weights, d_hidden; // to train: each label's share of the loss, and the gradient, set
} HeadLoss;

// The head and the cross-entropy, a chunk of label rows at a time.
void head_loss(Model *model, const Pass *pass, HeadLoss loss);
// f32 [rows, vocabulary] in scratch memory, for a few rows of the residual stream.
Tensor head_logits(Model *model, const Pass *pass, Tensor hidden);

// Fills model->rotary.
bool rotary_upload(const Model *model, Stream *stream, Error *error);
// Declares the whole model, as its config's family has it.
void architecture_declare(Model *model, Builder *builder);
