// A node's energy counters. One rank on each node reads them.
#pragma once

#include "base/strings.h"
#include "mesh/mesh.h"

typedef struct {
    char *path; // NULL for a GPU under NVML
    void *gpu;
    double unit, wrap; // joules a count; the count at which it starts again, or 0
    double last;
} EnergyCounter;

typedef struct {
    EnergyCounter *counters;
    int64_t count, capacity;
    Text sources; // such as "RAPL + NVML"
    void *nvml;
    bool is_everywhere; // whether each node has a counter
} Energy;

// All ranks make these calls. FIRN_SYSFS stands for /sys, for tests.
void energy_open(Energy *energy, Mesh *mesh);
// Joules on this rank's node since the last call, if it is the one that reads them, else 0. NaN if
// a counter has failed. It needs no other rank.
double energy_read(Energy *energy);
void energy_close(Energy *energy);
