// Tells a run early whether it will end within its job's time limit.
#pragma once

#include "base/settings.h"

enum { DEADLINE_FIRST_STEP = 25 }; // before it, the pace hasn't settled

typedef struct {
    double limit, ends_at; // of this job; 0 for none
    bool saves_in_time;    // whether firn itself stops before it
    bool is_in_chain;
    int64_t jobs; // that were last announced
} Deadline;

// The earliest of time_limit, max_time and Slurm's end of the job.
Deadline deadline_find(const Settings *settings, double started_at);
// Speaks at first, and whenever the run needs more jobs than it last said.
void deadline_compare(Deadline *deadline, double seconds_left);
