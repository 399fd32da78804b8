// A checkpoint's manifest: its format, the run's state, and a checksum of each file and of itself.
#pragma once

#include "base/json.h"

#define MANIFEST_FILE "firn_checkpoint.json"

typedef enum { MANIFEST_WHOLE, MANIFEST_DAMAGED, MANIFEST_NEWER } ManifestStatus;

// Covers all files that the folder holds.
bool manifest_write(const char *folder, json_t *state, Error *error);
// Checks every file. The caller releases *state, which is set only for a whole checkpoint.
ManifestStatus manifest_read(const char *folder, json_t **state, Error *error);
