// Which type each tensor gets in a file of a given kind, as llama-quantize chooses it.
#pragma once

#include "formats/gguf/rules.h"

typedef struct {
    const char *name;
    int file_type; // general.file_type
    BlockType usual;
} TypeMix;

const TypeMix *type_mix_find(const char *name); // NULL if there is none
// Sets the rules' types. Returns how many got a wider one because their rows fill no whole blocks.
int64_t type_mix_apply(const TypeMix *mix, const ModelConfig *config, TensorRules *rules);
