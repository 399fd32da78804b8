// A first run file: what the user gave, and the rest from the data and the planner.
#pragma once

#include "base/settings.h"

bool starter_write(Settings *settings, Text *out, Error *error);
