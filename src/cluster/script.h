// The sbatch script of a chain. Whatever a user has named is quoted in it, so it stays text.
#pragma once

#include "cluster/chain.h"
#include "plan/site.h"

typedef struct {
    const Settings *settings;
    const Site *site;
    const Chain *chain;
    const char *name, *partition; // the latter may be NULL
    int64_t nodes, ranks, cores;  // the last of a rank; 0 leaves it to Slurm
    double time_limit, warning;   // seconds; 0 for no limit
    bool has_whole_nodes;
    const char *scratch; // for caches; may be NULL
} JobShape;

// Fails for a name that an #SBATCH line can't hold.
bool script_write(const JobShape *job, Text *out, Error *error);
// Replaces {name}. The caller frees the result.
char *script_fill(const char *text, const char *name, const char *value);
