// Every operation on the chosen device against the reference, with its error and its speed.
#pragma once

#include "base/settings.h"

// Prints a line for each operation on stderr. The result has device, passed, failed and operations;
// the caller releases it. NULL if the device can't be opened.
json_t *selftest_run(const Settings *settings, Error *error);
