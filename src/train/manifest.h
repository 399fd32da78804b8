// A checkpoint's manifest: its format, the run's state, and a checksum of each file and of itself.
// All ranks make each call, share the files between them, and get the same outcome.
#pragma once

#include "mesh/mesh.h"

#define MANIFEST_FILE "firn_checkpoint.json"

typedef enum { MANIFEST_WHOLE, MANIFEST_DAMAGED, MANIFEST_NEWER } ManifestStatus;

// Covers all files that the folder holds.
bool manifest_write(Mesh *mesh, const char *folder, json_t *state, Error *error);
// Checks every file. The caller releases *state, which is set only for a whole checkpoint.
ManifestStatus manifest_read(Mesh *mesh, const char *folder, json_t **state, Error *error);
