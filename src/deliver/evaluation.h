// A model's loss on a data set.
#pragma once

#include "train/feed.h"

// Reads the data as `train` would. With held-out data in the settings, that is what is evaluated.
bool evaluation_run(const Settings *settings, Mesh *mesh, FeedTotals *totals, Error *error);
