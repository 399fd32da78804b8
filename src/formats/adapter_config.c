#include "formats/adapter_config.h"

#include "base/alloc.h"
#include "base/files.h"
#include "formats/config_reader.h"

#include <math.h>
#include <string.h>

static void refuse_variants(ConfigReader reader) {
    static const char *const unsupported[] = {
        "use_dora",        "use_qalora",   "lora_bias",         "alpha_pattern",
        "rank_pattern",    "arrow_config", "layer_replication", "alora_invocation_tokens",
        "modules_to_save", "use_bdlora",   "target_parameters", "trainable_token_indices"};
    for (int64_t i = 0; i < COUNT_OF(unsupported); i++)
        if (config_is_set(reader, unsupported[i]))
            config_refuse(reader,
                          "%s is not supported. Merge the adapter with PEFT's merge_and_unload, "
                          "and use the result as the model.",
                          unsupported[i]);
    const char *type = config_string(reader, "peft_type", "LORA");
    if (strcmp(type, "LORA") != 0)
        config_refuse(reader, "peft_type is %s. Use a LORA adapter.", type);
    if (strcmp(config_string(reader, "bias", "none"), "none") != 0)
        config_refuse(reader, "trained biases are not supported. Use an adapter with bias: none.");
    // These change the base's weights whenever PEFT loads the adapter.
    const char *start = json_string_at(reader.object, "init_lora_weights");
    if (start && (string_starts_with(start, "pissa") || strcmp(start, "olora") == 0 ||
                  strcmp(start, "corda") == 0 || strcmp(start, "loftq") == 0))
        config_refuse(reader,
                      "init_lora_weights: %s needs a changed base model. Save the adapter with "
                      "PEFT's path_initial_model_for_weight_conversion.",
                      start);
}

bool adapter_config_read(AdapterConfig *config, const char *folder, Error *error) {
    *config = (AdapterConfig){0};
    if (!folder_has_file(folder, ADAPTER_CONFIG_FILE))
        return fail_input(error,
                          "%s has no " ADAPTER_CONFIG_FILE ". Name a PEFT adapter in "
                          "adapter_name_or_path, and a whole model in model_name_or_path.",
                          folder);
    json_t *source = json_folder_read(folder, ADAPTER_CONFIG_FILE, error);
    if (!source)
        return false;
    error->kind = ERROR_NONE;
    ConfigReader reader = {source, error};
    refuse_variants(reader);
    config->rank = config_size(reader, "r", 8, 4096);
    config->alpha = config_number(reader, "lora_alpha", 8);
    config->dropout = config_number(reader, "lora_dropout", 0);
    config->rslora = config_flag(reader, "use_rslora", false);
    if (config->dropout >= 1)
        config_refuse(reader, "lora_dropout must be below 1.");
    const char *base = config_string(reader, "base_model_name_or_path", "");
    config->base_model = *base ? alloc_string(base) : NULL;
    json_decref(source);
    if (error->kind == ERROR_NONE)
        return true;
    error_context(error, "%s/" ADAPTER_CONFIG_FILE, folder);
    adapter_config_free(config);
    return false;
}

bool adapter_config_write(const AdapterConfig *config, const StringList *targets, bool transposed,
                          const char *folder, Error *error) {
    json_t *modules = json_array();
    for (int64_t i = 0; i < targets->count; i++)
        json_array_append_new(modules, json_string(targets->items[i]));
    const char *base = config->base_model ? config->base_model : "";
    json_t *alpha = config->alpha == floor(config->alpha) && config->alpha < 1e9
                        ? json_integer((json_int_t)config->alpha)
                        : json_real(config->alpha);
    json_t *value = json_pack(
        "{s:s, s:s, s:o, s:I, s:o, s:f, s:b, s:o, s:b, s:s, s:b}", "peft_type", "LORA", "task_type",
        "CAUSAL_LM", "base_model_name_or_path", json_from_bytes(base, (int64_t)strlen(base)), "r",
        (json_int_t)config->rank, "lora_alpha", alpha, "lora_dropout", config->dropout,
        "use_rslora", config->rslora, "target_modules", modules, "fan_in_fan_out", transposed,
        "bias", "none", "inference_mode", true);
    bool ok = json_folder_write(folder, ADAPTER_CONFIG_FILE, value, error);
    json_decref(value);
    return ok;
}

float adapter_scale(const AdapterConfig *config) {
    double rank = (double)config->rank;
    return (float)(config->alpha / (config->rslora ? sqrt(rank) : rank));
}

void adapter_config_free(AdapterConfig *config) {
    free(config->base_model);
    config->base_model = NULL;
}
