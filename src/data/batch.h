// A micro-batch on the host: samples end to end, with no padding.
#pragma once

#include "base/span.h"

typedef struct {
    int64_t tokens, samples, labels;
    int64_t longest; // tokens of the longest sample
} BatchShape;

// A sample in a batch. Only the host knows of it.
typedef struct {
    int64_t index; // in its data set
    Span labels;
} Member;

typedef struct {
    BatchShape shape, capacity;
    int32_t *ids;           // [tokens]
    int32_t *positions;     // [tokens], from 0 in each sample
    int32_t *sample_keys;   // [tokens], the sample's index in its data set; keys its dropout
    int32_t *sample_starts; // [samples + 1]
    int32_t *label_rows;    // [labels], ascending: the tokens whose successor is trained
    int32_t *targets;       // [labels], those successors
    Member *members;        // [samples]
} Batch;

void batch_create(Batch *batch, BatchShape capacity);
void batch_free(Batch *batch);
