// What `firn data` makes of a file, with a small SentencePiece tokenizer that adds a BOS.
#pragma once

#include "support/support.h"

#define TEMPLATE_FILE(name) FIRN_FIXTURES "/templates/" name ".jinja"
#define TEXT_MODEL FIRN_FIXTURES "/tokenizers/mistral"
#define DATA_COMMAND                                                                               \
    "data --model_name_or_path " TEXT_MODEL                                                        \
    " --chat_template_path " TEMPLATE_FILE("reasoning") " --dataset_name "

// The samples as text, a line each, with the trained tokens between [ and ]. The caller frees it.
char *dump_text(const char *path, const char *flags);
void expect_dump(const char *path, const char *flags, const char *wanted);
void expect_same_dump(const char *path, const char *flags, const char *clean_path);
void expect_bad_data(const char *path, const char *phrase);
// Writes a scratch file with each ' turned into ".
const char *scratch_json(const char *name, const char *contents);
