// Where a rank's steps spend their time, by operation, and how close each comes to the device's
// limits.
#pragma once

#include "device/device.h"

// Products are told apart by their shape.
enum { PROFILE_THIN = OP_KINDS, PROFILE_GROUPED, PROFILE_ROWS };

typedef struct {
    int kind;
    int64_t calls;
    double seconds;
    OpCost cost;
} ProfileRow;

// Starts as zero.
typedef struct {
    ProfileRow rows[PROFILE_ROWS];
    int64_t steps;
    double seconds; // of those steps, with all that is no operation
} Profile;

StreamWatcher profile_note;
// Measures the device's peaks in that type, which drops all its tensors, and prints the table.
void profile_print(Profile *profile, Device *device, NumberType type);
