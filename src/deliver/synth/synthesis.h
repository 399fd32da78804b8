// Training data from other models: takes each seed through the roles and writes its record.
#pragma once

#include "deliver/synth/reply.h"

typedef struct {
    bool started;    // the input was good, so the figures count even if the run then failed
    int64_t seeds;   // of this shard
    int64_t skipped; // bad seeds, of all shards
    int64_t resumed; // records that earlier runs wrote
    int64_t written, failed;
    int64_t failures[REPLY_KINDS]; // by each failed seed's last reply
    int64_t requests, prompt_tokens, completion_tokens;
} SynthesisTotals;

bool synthesis_run(const Settings *settings, SynthesisTotals *totals, Error *error);
