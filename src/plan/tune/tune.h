// `firn tune`: a search over arrangements by short real runs.
#pragma once

#include "plan/planner.h"
#include "plan/torch/runs.h"

#include <stdio.h>

// Returns `best`, `trials` and `output`.
json_t *tune_run(Planner *planner, Error *error);
// The same search on each sweep of a table, with its results in place of runs. Returns `sweeps`.
json_t *tune_replay(const RunTable *table, const Prediction *predictions, int64_t trials);

void tune_print_replay(const json_t *replay, FILE *out);

// trial.c
typedef struct {
    double step_seconds; // 0 if it failed
    char *failure;       // then why; the caller frees it
} TrialResult;

// Its files get the name `stem` with an ending each. Fails if nothing could be started.
bool trial_run(Planner *planner, const json_t *layout, double planned_seconds, const char *stem,
               TrialResult *result, Error *error);
