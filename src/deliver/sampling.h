// Picks the next token from its logits.
#pragma once

#include "base/settings.h"

// `draw` is uniform in [0, 1). Returns -1 if a logit isn't finite.
int32_t sampling_pick(const Settings *settings, const float *logits, int64_t count, double draw);
