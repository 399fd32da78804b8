// Writes a model with its adapter added into the weights, as transformers saves one.
#pragma once

#include "base/settings.h"

typedef struct {
    const char *folder; // one of the settings' strings
    const char *dtype;
    int64_t tensors, adapted;
    double lost;      // the norm of the rounding error over that of the adapter's change
    double unchanged; // the share of changed weights that were rounded back to the base's value
} MergeResult;

bool merging_run(const Settings *settings, MergeResult *result, Error *error);
