// What `firn submit` refuses before a job can waste an allocation on it.
#pragma once

#include "cluster/script.h"
#include "plan/plan.h"

bool check_output_dir(const Settings *settings, Error *error);
// Against the site's file, and against Slurm if `live` answers.
bool check_partition(const JobShape *job, Partition partition, SlurmPartition live, Error *error);
// Memory, the time of a step, the saves and the disk. For firn it may set save_interval.
bool check_plan(const JobShape *job, Settings *settings, const json_t *plan, Error *error);
