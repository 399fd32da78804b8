// The commands. Each prints its result on stdout, or returns false with the reason.
#pragma once

#include "base/settings.h"

bool command_train(Settings *settings, Error *error);
bool command_data(Settings *settings, Error *error);
bool command_eval(Settings *settings, Error *error);
bool command_generate(Settings *settings, Error *error);

// Prints one line of JSON on stdout and releases the value.
void command_print_json(json_t *result);
