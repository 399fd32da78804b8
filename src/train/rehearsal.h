// All that a run ever asks of a device, at its largest. The trainer and the plan share it.
#pragma once

#include "train/feed.h"

typedef struct {
    const Settings *settings;
    Feed *training, *held_out, *reference;
    const ModelSource *teacher; // its folder is NULL if there is none
} Rehearsal;

// Gives the feeds their objective. The rehearsal must outlive the work.
EngineWork rehearsal_work(Rehearsal *rehearsal);
int64_t rehearsal_eval_batch(const Settings *settings, int64_t micro_batch);
OrderOptions rehearsal_order(const Settings *settings);
OrderOptions rehearsal_held_out_order(const Settings *settings);
