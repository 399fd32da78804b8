// The tokens that end a model's answer.
#pragma once

#include "data/codec.h"
#include "model/source.h"

#define GENERATION_CONFIG "generation_config.json"

// A list of ids, each once: the template's if `is_chat`, the tokenizer's and the generation
// config's. The first is the one to call the end token. The codec must have a tokenizer.
json_t *stops_list(const ModelSource *source, const Codec *codec, bool is_chat);
bool stops_have(const json_t *stops, int64_t id);
