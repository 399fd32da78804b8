// The conformance table: for each operation, a maker of random cases that any device can run.
#pragma once

#include "base/alloc.h"
#include "base/random.h"
#include "device/calls.h"

enum { MOST_OPERANDS = 16, MOST_OPS = 2 };

typedef struct {
    Tensor whole;     // with a margin around the operand, which must stay as it was
    int32_t *indices; // its contents, if it is an index tensor
    float low, high;  // the range of its values, if not -2 to 2
    bool unspecified;
} Operand;

typedef struct {
    Device *device;
    uint64_t key, draws;
    bool large;
    Operand operands[MOST_OPERANDS];
    int operand_count;
    Op ops[MOST_OPS];
    int op_count;
} Case;

typedef void CaseMaker(Case *test);
extern CaseMaker *const conformance_table[OP_KINDS];
