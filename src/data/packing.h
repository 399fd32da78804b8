// Puts samples into rows of a fixed length: the longest first, each where it leaves the least room.
#pragma once

#include "data/dataset.h"

typedef struct {
    int64_t rows;
    int64_t *starts;  // [rows + 1], into `members`
    int64_t *members; // samples; rows and their members are in the order of the file
} Packing;

// With `shuffle`, samples of one length take their places in random order.
Packing packing_create(const Dataset *dataset, int64_t length, bool shuffle, uint64_t seed);
void packing_free(Packing *packing);
