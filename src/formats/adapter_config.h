// A PEFT LoRA adapter's adapter_config.json.
#pragma once

#include "base/json.h"
#include "base/strings.h"

#define ADAPTER_CONFIG_FILE "adapter_config.json"

typedef struct {
    int64_t rank;
    double alpha, dropout;
    bool rslora;
    char *base_model; // may be NULL
} AdapterConfig;

// Refuses the LoRA variants that firn would compute wrongly.
bool adapter_config_read(AdapterConfig *config, const char *folder, Error *error);
// `targets` are ends of module names; `transposed` is PEFT's fan_in_fan_out.
bool adapter_config_write(const AdapterConfig *config, const StringList *targets, bool transposed,
                          const char *folder, Error *error);
float adapter_scale(const AdapterConfig *config);
void adapter_config_free(AdapterConfig *config);
