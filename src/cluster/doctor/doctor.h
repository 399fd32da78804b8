// `firn doctor`: reads logs, run folders and job scripts, and names the cause.
#pragma once

#include "base/settings.h"

// `cause`, `summary` and `findings`.
json_t *doctor_examine(const Settings *settings, Error *error);
void doctor_print(const json_t *verdict);
