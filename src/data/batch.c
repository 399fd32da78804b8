#include "data/batch.h"

#include "base/alloc.h"

void batch_create(Batch *batch, BatchShape capacity) {
    *batch = (Batch){.capacity = capacity,
                     .ids = alloc_zeroed(capacity.tokens, sizeof(int32_t)),
                     .positions = alloc_zeroed(capacity.tokens, sizeof(int32_t)),
                     .sample_keys = alloc_zeroed(capacity.tokens, sizeof(int32_t)),
                     .sample_starts = alloc_zeroed(capacity.samples + 1, sizeof(int32_t)),
                     .label_rows = alloc_zeroed(capacity.labels, sizeof(int32_t)),
                     .targets = alloc_zeroed(capacity.labels, sizeof(int32_t)),
                     .members = alloc_zeroed(capacity.samples, sizeof(Member))};
}

void batch_free(Batch *batch) {
    free(batch->ids);
    free(batch->positions);
    free(batch->sample_keys);
    free(batch->sample_starts);
    free(batch->label_rows);
    free(batch->targets);
    free(batch->members);
    *batch = (Batch){0};
}
