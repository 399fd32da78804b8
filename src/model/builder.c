#include "model/builder.h"

#include "base/alloc.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#define ALL_LINEAR "all-linear"

void builder_enter(Builder *builder, int unit, const char *format, ...) {
    char scope[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(scope, sizeof scope, format, arguments);
    va_end(arguments);
    free(builder->scope);
    builder->scope = alloc_string(scope);
    builder->unit = unit;
}

Parameter *builder_add(Builder *builder, const char *name, Parameter parameter) {
    parameter.name = alloc_format("%s%s", builder->scope, name);
    parameter.trains = builder->trains && !builder->source->has_adapter;
    return store_add(builder->store, builder->unit, parameter);
}

Parameter *builder_matrix(Builder *builder, const char *name, int64_t rows, int64_t cols) {
    return builder_add(builder, name,
                       (Parameter){.shape = {2, {rows, cols}},
                                   .type = builder->type,
                                   .decays = true,
                                   .start = {START_NORMAL, builder->config->initializer_range}});
}

Parameter *builder_vector(Builder *builder, const char *name, int64_t size, float start) {
    return builder_add(
        builder, name,
        (Parameter){.shape = {1, {size}}, .type = TYPE_F32, .start = {START_CONSTANT, start}});
}

static bool matches(const char *module, const char *target) {
    size_t rest = strlen(module) - strlen(target);
    return strcmp(target, ALL_LINEAR) == 0 ||
           (string_ends_with(module, target) && (rest == 0 || module[rest - 1] == '.'));
}

bool builder_adapts(Builder *builder, const char *name) {
    const ModelSource *source = builder->source;
    if (!source->has_adapter)
        return false;
    char *module = alloc_format("%s%s", builder->scope, name);
    char *tensor = alloc_format(ADAPTER_PREFIX "%s.lora_A.weight", module);
    bool adapts = source_find_tensor(&source->adapter_weights, tensor) != NULL;
    for (int64_t i = 0; i < source->targets.count; i++)
        adapts |= matches(module, source->targets.items[i]);
    string_list_add(&builder->modules, module);
    if (adapts)
        string_list_add(&builder->adapted, module);
    free(tensor);
    free(module);
    return adapts;
}

Parameter *builder_add_adapter(Builder *builder, const char *module, char half, int64_t rows,
                               int64_t cols, bool joined) {
    Start start = {START_UNIFORM, 1 / sqrtf((float)cols)};
    Parameter parameter = {
        .name = alloc_format(ADAPTER_PREFIX "%s%s.lora_%c.weight", builder->scope, module, half),
        .shape = {2, {rows, cols}},
        .type = builder->type,
        .trains = builder->trains,
        .decays = true,
        .in_adapter = true,
        .joined = joined,
        .start = half == 'A' ? start : (Start){START_CONSTANT, 0}};
    return store_add(builder->store, builder->unit, parameter);
}

static int64_t count_matches(const StringList *modules, const char *target) {
    int64_t count = 0;
    for (int64_t i = 0; i < modules->count; i++)
        count += matches(modules->items[i], target);
    return count;
}

static void list_endings(const StringList *modules, StringList *endings) {
    for (int64_t i = 0; i < modules->count; i++) {
        const char *ending = strrchr(modules->items[i], '.') + 1;
        if (!string_list_has(endings, ending))
            string_list_add(endings, ending);
    }
}

bool builder_check_targets(const Builder *builder, Error *error) {
    const StringList *targets = &builder->source->targets;
    for (int64_t i = 0; i < targets->count; i++) {
        if (count_matches(&builder->modules, targets->items[i]) > 0)
            continue;
        StringList endings = {0};
        Text known = {0};
        list_endings(&builder->modules, &endings);
        string_list_join(&endings, ", ", &known);
        error_set(error, ERROR_INPUT,
                  "lora_target_modules: \"%s\" matches no linear layer in this model's blocks. "
                  "Use " ALL_LINEAR ", or some of: %s.",
                  targets->items[i], text_string(&known));
        text_free(&known);
        string_list_free(&endings);
        return false;
    }
    return true;
}

void builder_list_targets(const Builder *builder, StringList *targets) {
    StringList endings = {0};
    list_endings(&builder->adapted, &endings);
    for (int64_t i = 0; i < endings.count; i++) {
        const char *ending = endings.items[i];
        if (count_matches(&builder->adapted, ending) == count_matches(&builder->modules, ending)) {
            string_list_add(targets, ending);
            continue;
        }
        for (int64_t j = 0; j < builder->adapted.count; j++)
            if (matches(builder->adapted.items[j], ending))
                string_list_add(targets, builder->adapted.items[j]);
    }
    string_list_free(&endings);
}

void builder_free(Builder *builder) {
    free(builder->scope);
    string_list_free(&builder->modules);
    string_list_free(&builder->adapted);
}
