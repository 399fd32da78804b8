// Runs cases of the conformance table on a device, and compares them with the reference.
#pragma once

#include "device/check/cases.h"

typedef struct {
    Case test;
    float *values[MOST_OPERANDS]; // of each operand, afterwards
    double seconds;               // that the checked operation took, the second time
    Error failure;
} Outcome;

// Leaves the device dry. With `is_timed`, the values mean nothing.
Outcome check_run(Device *device, OpKind kind, int number, CaseShape shape, bool is_timed);
// The largest difference, relative to its operand's largest value, goes into *worst if it is
// larger.
bool check_compare(const Outcome *got, const Outcome *wanted, double *worst, Error *error);
void outcome_free(Outcome *outcome);

typedef struct {
    int small_cases, large_cases;
    CaseShape shape;
} CheckPlan;

// Where the device has a plainer way, it warns, takes that, and checks again.
bool check_operation(Device *device, OpKind kind, CheckPlan plan, double *worst, Error *error);
