// Tokenised samples, ready to train on: cut to max_length, each with at least one label.
#pragma once

#include "data/codec.h"

typedef struct Dataset Dataset;

typedef struct {
    int64_t vocabulary; // ids and labels must be below it
    int64_t positions;  // the longest sample that the model can take; 0 for no limit
} ModelLimits;

typedef struct {
    Dataset *train;
    Dataset *held_out; // NULL without eval_dataset_name or eval_fraction
} Splits;

// Prepares the run's data or finds it in the cache, says what it holds and what was dropped, and
// refuses data that would waste the run.
bool splits_open(Splits *splits, const Settings *settings, const Codec *codec, ModelLimits limits,
                 Error *error);
void splits_free(Splits *splits);
// As splits_open, for one file, folder or glob.
Dataset *dataset_open(const char *name, const Settings *settings, const Codec *codec,
                      ModelLimits limits, Error *error);
void dataset_free(Dataset *dataset);

int64_t dataset_samples(const Dataset *dataset);
// A hash of the samples' ids and labels in order: equal exactly when the model sees the same data.
uint64_t dataset_fingerprint(const Dataset *dataset);
