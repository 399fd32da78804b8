// The tokenizer and chat template that a run's settings select.
#pragma once

#include "base/settings.h"
#include "text/chat.h"

// Either part may be absent, which is an error only once text needs it: token ids need neither.
typedef struct {
    Tokenizer *tokenizer;
    ChatTemplate *template;
    Error no_tokenizer, no_template; // why it is absent, and the remedy
    bool has_own_template;           // even one that firn can't read
} Codec;

// An adapter's folder (or NULL) comes before the model's. With from_scratch, a folder without a
// tokenizer or template gets the built-in one. The model's may be a GGUF file.
bool codec_open(Codec *codec, const Settings *settings, const char *model_folder,
                const char *adapter_folder, Error *error);
bool codec_save(const Codec *codec, const char *folder, Error *error);
void codec_free(Codec *codec);
