// A GGUF as a config and float32 tensors with transformers' names, decoded as they are read.
#pragma once

#include "formats/model_config.h"
#include "formats/safetensors.h"

// `weights` may be NULL. Both must be freed even if this fails.
bool gguf_open_model(const char *path, ModelConfig *config, TensorFiles *weights, Error *error);
