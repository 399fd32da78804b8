// Prompts with {{ name }} in them. What is put in is never read as a template again.
#pragma once

#include "base/json.h"
#include "base/strings.h"

// Checks the form, and adds the names that it uses, spelt as key_normalise gives them.
bool template_names(const char *template, StringList *names, Error *error);
// For a checked template whose names are all in `values`. Returns a new string.
json_t *template_fill(const char *template, const json_t *values);
