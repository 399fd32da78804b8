// The order in which a data set is trained, counted in rows: a row is one sample or one pair, or
// with packing several that fill up to max_length tokens. Any epoch can be entered anywhere, so a
// resume needs no state.
#pragma once

#include "data/batch.h"
#include "data/dataset.h"

typedef struct Order Order;

typedef struct {
    int64_t packed_length; // 0 for no packing
    bool shuffle;          // anew in each epoch
    uint64_t seed;
} OrderOptions;

typedef struct {
    int64_t epoch, first, count;
} RowRange;

Order *order_create(const Dataset *dataset, OrderOptions options);
void order_free(Order *order);
int64_t order_rows(const Order *order); // in an epoch
// Bounds each count of any batch of up to `rows` rows, in any epoch.
BatchShape order_worst_batch(const Order *order, int64_t rows);
BatchShape order_measure(Order *order, RowRange rows);
void order_fill(Order *order, RowRange rows, Batch *batch);
