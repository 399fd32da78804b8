// What layers need while they declare their parameters.
#pragma once

#include "model/parameters.h"
#include "model/source.h"

typedef struct {
    ParameterStore *store;
    const ModelSource *source;
    const ModelConfig *config;
    NumberType type; // of the products
    bool trains;     // the adapter if there is one, else everything
    int unit;
    char *scope; // what names start with: model.layers.3.
    // Every linear module so far that could have an adapter, and those that have one.
    StringList modules, adapted;
} Builder;

void builder_enter(Builder *builder, int unit, const char *format, ...) PRINTF_LIKE(3);
// Declares a parameter of the base model, whose name is the scope and then `name`.
Parameter *builder_add(Builder *builder, const char *name, Parameter parameter);
// In the products' type, with weight decay, starting from normal values.
Parameter *builder_matrix(Builder *builder, const char *name, int64_t rows, int64_t cols);
// In f32, without weight decay.
Parameter *builder_vector(Builder *builder, const char *name, int64_t size, float start);
// Whether the linear module `name` of the scope gets an adapter.
bool builder_adapts(Builder *builder, const char *name);
Parameter *builder_add_adapter(Builder *builder, const char *module, char half, int64_t rows,
                               int64_t cols, bool joined);
// Fails if one of lora_target_modules has matched nothing.
bool builder_check_targets(const Builder *builder, Error *error);
// The shortest list for adapter_config.json that selects the adapted modules.
void builder_list_targets(const Builder *builder, StringList *targets);
void builder_free(Builder *builder);
