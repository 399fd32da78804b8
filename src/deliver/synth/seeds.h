// The seed prompts of one shard, checked against the roles before any request is made.
#pragma once

#include "deliver/synth/roles.h"

typedef struct {
    int64_t number; // among all shards' seeds, from 0; it tells repeated prompts apart
    const char *path;
    int64_t line;
    json_t *values;  // `prompt`, the stored answers by role, and the columns that prompts quote
    json_t *history; // the turns before the prompt
    bool written;
} Seed;

typedef struct {
    Seed *items; // item i is seed number i * shards + shard
    int64_t count, capacity;
    int64_t total, skipped; // of all shards
    uint64_t hash;          // of all shards' seeds, whatever files hold them
    StringList paths;
} Seeds;

// They must be freed even if this fails.
bool seeds_read(Seeds *seeds, const Settings *settings, const Roles *roles, Error *error);
void seeds_free(Seeds *seeds);
