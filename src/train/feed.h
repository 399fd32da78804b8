// Takes rows of a data set through the model, a micro-batch at a time, and sums their losses.
#pragma once

#include "data/order.h"
#include "model/engine.h"

typedef struct {
    Order *order; // NULL for no data
    int64_t batch_rows;
    BatchShape worst;
    bool trains;
    Batch batch;
    float *weights, *losses; // for each label
} Feed;

typedef struct {
    double loss; // summed over the labels
    int64_t tokens, labels;
} FeedTotals;

// The data set may be NULL.
void feed_create(Feed *feed, const Dataset *dataset, OrderOptions options, int64_t batch_rows,
                 bool trains);
void feed_free(Feed *feed);
// The worst micro-batch, for a dry device.
void feed_rehearse(const Feed *feed, Engine *engine);
// A feed that trains adds the gradient of the rows' mean loss. A stop request ends this between two
// micro-batches, with ERROR_STOPPED.
bool feed_run(Feed *feed, Engine *engine, RowRange rows, uint64_t dropout_key, FeedTotals *totals,
              Error *error);
// All rows of a feed that doesn't train, with a progress bar.
bool feed_evaluate(Feed *feed, Engine *engine, FeedTotals *totals, Error *error);
