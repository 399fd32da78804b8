// For pretraining: joins stored samples end to end, and cuts them into rows of one length.
#pragma once

#include "data/prepare.h"

typedef struct {
    int64_t length;
    SampleSink *sink;
    void *context;
    int32_t *ids, *labels; // of the row so far
    int64_t filled, rows, documents;
} Joiner;

Joiner joiner_create(int64_t length, SampleSink *sink, void *context);
// A SampleSink that hands full rows on.
bool joiner_add(void *joiner, const char *bytes, int64_t length, Error *error);
// Frees the joiner. The tokens after the last full row are left out, unless there is no such row.
// Adds documents and left_over to the summary, which is NULL after a failure.
bool joiner_finish(Joiner *joiner, json_t *summary, Error *error);
