// The commands. Each prints its result on stdout, or returns false with the reason.
#pragma once

#include "base/settings.h"
#include "mesh/mesh.h"

bool command_train(Settings *settings, Mesh *mesh, Error *error);
bool command_data(Settings *settings, Mesh *mesh, Error *error);
bool command_plan(Settings *settings, Mesh *mesh, Error *error);
bool command_tune(Settings *settings, Mesh *mesh, Error *error);
bool command_eval(Settings *settings, Mesh *mesh, Error *error);
bool command_generate(Settings *settings, Mesh *mesh, Error *error);
bool command_selftest(Settings *settings, Mesh *mesh, Error *error);

// Prints one line of JSON on stdout and releases the value.
void command_print_json(json_t *result);
