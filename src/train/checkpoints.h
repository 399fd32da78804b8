// The checkpoint-N folders of a run. One appears under its name only when it is whole.
// All ranks make the calls that take a mesh; the others are the leader's.
#pragma once

#include "mesh/mesh.h"

typedef struct {
    int64_t step; // 0 for none
    json_t *state;
} Checkpoint;

char *checkpoint_path(const char *run_folder, int64_t step);
// The step in a folder's name, or 0.
int64_t checkpoint_step(const char *name);
// The newest whole checkpoint; warns of each damaged one after it. Fails if all are damaged.
bool checkpoints_find(Mesh *mesh, const char *run_folder, Checkpoint *found, Error *error);
// Renames those after `step` to damaged-checkpoint-N, so that the run can write them again.
bool checkpoints_set_aside(const char *run_folder, int64_t step, Error *error);
// Removes all but the newest `kept`; 0 keeps all.
bool checkpoints_prune(const char *run_folder, int64_t kept, Error *error);

typedef bool CheckpointWriter(void *context, const char *folder, Error *error);
bool checkpoint_write(Mesh *mesh, const char *run_folder, Checkpoint checkpoint,
                      CheckpointWriter *write, void *context, Error *error);
