// Each family of models as a description over the shared layers, with transformers' names.
#include "model/model.h"

#include <math.h>

// Leaves the builder in the embedding's unit.
static void declare_embedding(Model *model, Builder *builder, const char *body, const char *name) {
    const ModelConfig *config = model->config;
    builder_enter(builder, EMBEDDING_UNIT, "%s", body);
    model->embedding = builder_matrix(builder, name, config->vocabulary, config->hidden);
    model->embedding->start.zero_row = config->pad_token + 1;
}

static void declare_head(Model *model, Builder *builder, const char *body, NormKind kind,
                         const char *norm) {
    const ModelConfig *config = model->config;
    builder_enter(builder, HEAD_UNIT, "%s", body);
    model->head_norm = norm_declare(builder, kind, norm, config->hidden);
    builder_enter(builder, HEAD_UNIT, "lm_head.");
    model->head = config->tied_head
                      ? model->embedding
                      : builder_matrix(builder, "weight", config->vocabulary, config->hidden);
}

static LinearSpec conv1d(const char *name, int64_t inputs, int64_t outputs, double deviation) {
    return (LinearSpec){inputs, {{name, outputs}}, .bias = true, .transposed = true, deviation};
}

static void declare_gpt2(Model *model, Builder *builder) {
    const ModelConfig *config = model->config;
    int64_t hidden = config->hidden;
    double to_residual = config->initializer_range / sqrt(2 * (double)config->layers);
    declare_embedding(model, builder, "transformer.", "wte.weight");
    model->position_embedding = builder_matrix(builder, "wpe.weight", config->positions, hidden);
    for (int block = 0; block < config->layers; block++) {
        Branch *branches = &model->branches[block * BLOCK_LAYERS];
        double scale = (config->scales_attention ? 1 / sqrt((double)config->head_size) : 1) /
                       (config->scales_attention_by_layer ? block + 1 : 1);
        builder_enter(builder, FIRST_BLOCK_UNIT + block, "transformer.h.%d.", block);
        branches[0].norm = norm_declare(builder, NORM_LAYER, "ln_1", hidden);
        branches[0].layer = attention_declare(
            builder, (AttentionSpec){.input = conv1d("attn.c_attn", hidden, 3 * hidden, 0),
                                     .output = conv1d("attn.c_proj", hidden, hidden, to_residual),
                                     .scale = scale});
        branches[1].norm = norm_declare(builder, NORM_LAYER, "ln_2", hidden);
        branches[1].layer =
            mlp_declare(builder, conv1d("mlp.c_fc", hidden, config->mlp_width, 0),
                        conv1d("mlp.c_proj", config->mlp_width, hidden, to_residual));
    }
    declare_head(model, builder, "transformer.", NORM_LAYER, "ln_f");
}

static Layer *llama_attention(Model *model, Builder *builder) {
    const ModelConfig *config = model->config;
    int64_t queries = config->heads * config->head_size;
    int64_t keys = config->kv_heads * config->head_size;
    bool qwen2 = config->family == FAMILY_QWEN2;
    AttentionSpec spec = {.input = {config->hidden,
                                    {{"self_attn.q_proj", queries},
                                     {"self_attn.k_proj", keys},
                                     {"self_attn.v_proj", keys}},
                                    .bias = qwen2 || config->attention_bias},
                          .output = {queries,
                                     {{"self_attn.o_proj", config->hidden}},
                                     .bias = !qwen2 && config->attention_bias},
                          .rotary = &model->rotary,
                          .scale = 1 / sqrt((double)config->head_size)};
    if (config->family == FAMILY_QWEN3) {
        spec.query_norm = "self_attn.q_norm";
        spec.key_norm = "self_attn.k_norm";
    }
    return attention_declare(builder, spec);
}

static Layer *llama_mlp(Builder *builder) {
    const ModelConfig *config = builder->config;
    int64_t width = config->mlp_width;
    return mlp_declare(builder,
                       (LinearSpec){config->hidden,
                                    {{"mlp.gate_proj", width}, {"mlp.up_proj", width}},
                                    config->mlp_bias},
                       (LinearSpec){width, {{"mlp.down_proj", config->hidden}}, config->mlp_bias});
}

// Llama and its descendants.
static void declare_llama(Model *model, Builder *builder) {
    const ModelConfig *config = model->config;
    declare_embedding(model, builder, "model.", "embed_tokens.weight");
    for (int block = 0; block < config->layers; block++) {
        Branch *branches = &model->branches[block * BLOCK_LAYERS];
        builder_enter(builder, FIRST_BLOCK_UNIT + block, "model.layers.%d.", block);
        branches[0].norm = norm_declare(builder, NORM_RMS, "input_layernorm", config->hidden);
        branches[0].layer = llama_attention(model, builder);
        branches[1].norm =
            norm_declare(builder, NORM_RMS, "post_attention_layernorm", config->hidden);
        branches[1].layer = llama_mlp(builder);
    }
    declare_head(model, builder, "model.", NORM_RMS, "norm");
}

void architecture_declare(Model *model, Builder *builder) {
    if (model->config->family == FAMILY_GPT2)
        declare_gpt2(model, builder);
    else
        declare_llama(model, builder);
}
