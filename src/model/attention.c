// Causal self-attention with grouped keys, optional per-head norms and rotary positions.
#include "model/layer.h"

#include "base/alloc.h"

typedef struct {
    Layer layer;
    Linear input, output;
    Norm query_norm, key_norm;
    const Tensor *rotary;
    int64_t head_size, query_width, key_width;
    float scale;
} Attention;

typedef struct {
    Tensor projected; // [tokens, queries | keys | values]; rotated in place if there is no norm
    Tensor mixed, log_sums;
    Tensor input_narrowed, output_narrowed;
    Tensor cache; // [tokens, keys | values]
} State;

static Tensor queries_of(const Attention *self, Tensor all) {
    return tensor_cols(all, 0, self->query_width);
}

static Tensor keys_of(const Attention *self, Tensor all) {
    return tensor_cols(all, self->query_width, self->key_width);
}

static Tensor values_of(const Attention *self, Tensor all) {
    return tensor_cols(all, self->query_width + self->key_width, self->key_width);
}

static void rotate(const Attention *self, const Pass *pass, Tensor all, bool inverse) {
    if (self->rotary)
        op_rotate(pass->stream,
                  (RotateArgs){tensor_cols(all, 0, self->query_width + self->key_width),
                               *self->rotary, pass->positions, self->head_size, inverse});
}

// The queries and keys as attention takes them. Normed ones are cheaper to redo than to keep.
static Tensor queries_and_keys(const Attention *self, const Pass *pass, Tensor projected) {
    if (!self->query_norm.weight)
        return projected;
    Tensor normed = pass_scratch(pass, self->query_width + self->key_width);
    norm_forward(&self->query_norm, pass, queries_of(self, projected), queries_of(self, normed));
    norm_forward(&self->key_norm, pass, keys_of(self, projected), keys_of(self, normed));
    rotate(self, pass, normed, false);
    return normed;
}

static AttentionArgs operands(const Attention *self, const Pass *pass, const State *state) {
    Tensor ready = queries_and_keys(self, pass, state->projected);
    return (AttentionArgs){.q = queries_of(self, ready),
                           .k = keys_of(self, ready),
                           .v = values_of(self, state->projected),
                           .out = state->mixed,
                           .log_sums = state->log_sums,
                           .sample_starts = pass->sample_starts,
                           .head_size = self->head_size,
                           .longest = pass->shape.longest,
                           .past = pass->past,
                           .scale = self->scale};
}

// Puts the new rows after those in the cache, and returns them all.
static Tensor remember(const Pass *pass, Tensor cache, Tensor rows) {
    op_add(pass->stream, (AddArgs){.out = tensor_rows(cache, pass->past, rows.rows), .x = rows});
    return tensor_rows(cache, 0, pass->past + rows.rows);
}

static void forward(const Layer *layer, const Pass *pass, Tensor x, Tensor y, void *memory) {
    const Attention *self = (const Attention *)layer;
    State *state = memory;
    state->projected = pass_keep(pass, self->input.outputs);
    state->mixed = pass_keep(pass, self->query_width);
    state->log_sums = pass_keep_as(pass, TYPE_F32, self->query_width / self->head_size, x.rows);
    state->input_narrowed = linear_forward(&self->input, pass, x, state->projected);
    if (!self->query_norm.weight)
        rotate(self, pass, state->projected, false);
    AttentionArgs args = operands(self, pass, state);
    if (pass->caches) {
        args.k = remember(pass, tensor_cols(state->cache, 0, self->key_width), args.k);
        args.v =
            remember(pass, tensor_cols(state->cache, self->key_width, self->key_width), args.v);
    }
    op_attention(pass->stream, args);
    state->output_narrowed = linear_forward(&self->output, pass, state->mixed, y);
}

static void backward(const Layer *layer, const Pass *pass, Tensor x, Tensor d_y, Tensor d_x,
                     const void *memory) {
    const Attention *self = (const Attention *)layer;
    const State *state = memory;
    Tensor d_mixed = pass_scratch(pass, self->query_width);
    Tensor d_projected = pass_scratch(pass, self->input.outputs);
    Tensor d_queries = queries_of(self, d_projected);
    Tensor d_keys = keys_of(self, d_projected);
    linear_backward(&self->output, pass, state->mixed, state->output_narrowed, d_y, d_mixed, false);
    op_attention_backward(pass->stream,
                          (AttentionBackwardArgs){operands(self, pass, state), d_mixed, d_queries,
                                                  d_keys, values_of(self, d_projected)});
    rotate(self, pass, d_projected, true);
    if (self->query_norm.weight) {
        norm_backward(&self->query_norm, pass, queries_of(self, state->projected), d_queries,
                      d_queries, false);
        norm_backward(&self->key_norm, pass, keys_of(self, state->projected), d_keys, d_keys,
                      false);
    }
    linear_backward(&self->input, pass, x, state->input_narrowed, d_projected, d_x, false);
}

static void reserve_cache(const Layer *layer, Device *device, NumberType type, int64_t tokens,
                          void *memory) {
    int64_t width = ((const Attention *)layer)->key_width;
    ((State *)memory)->cache = device_take(device, MEMORY_SAVED, type, tokens, 2 * width);
}

Layer *attention_declare(Builder *builder, AttentionSpec spec) {
    const ModelConfig *config = builder->config;
    Attention *self = alloc_zeroed(1, sizeof *self);
    *self = (Attention){.layer = {sizeof(State), forward, backward, reserve_cache},
                        .rotary = spec.rotary,
                        .head_size = config->head_size,
                        .query_width = config->heads * config->head_size,
                        .key_width = config->kv_heads * config->head_size,
                        .scale = (float)spec.scale};
    linear_declare(&self->input, builder, spec.input);
    linear_declare(&self->output, builder, spec.output);
    if (spec.query_norm) {
        self->query_norm = norm_declare(builder, spec.norm_kind, spec.query_norm, self->head_size);
        self->key_norm = norm_declare(builder, spec.norm_kind, spec.key_norm, self->head_size);
    }
    return &self->layer;
}
