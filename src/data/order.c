#include "data/order.h"

#include "base/alloc.h"
#include "base/random.h"
#include "data/packing.h"

struct Order {
    const Dataset *dataset;
    OrderOptions options;
    Packing packing; // only its count of rows, where each sample is a row
    int64_t *shuffled, shuffled_epoch;
};

Order *order_create(const Dataset *dataset, OrderOptions options) {
    Order *order = alloc_zeroed(1, sizeof *order);
    *order = (Order){
        dataset, options, {dataset->count / size_max(dataset->sides, 1)}, .shuffled_epoch = -1};
    if (options.packed_length > 0)
        order->packing =
            packing_create(dataset, options.packed_length, options.shuffle, options.seed);
    if (options.shuffle)
        order->shuffled = alloc_zeroed(order->packing.rows, sizeof(int64_t));
    return order;
}

void order_free(Order *order) {
    if (!order)
        return;
    packing_free(&order->packing);
    free(order->shuffled);
    free(order);
}

int64_t order_rows(const Order *order) {
    return order->packing.rows;
}

static void add_sample(Batch *batch, Sample sample, int64_t index) {
    BatchShape *shape = &batch->shape;
    if (batch->ids) {
        INVARIANT(shape->tokens + sample.length <= batch->capacity.tokens &&
                  shape->labels + sample.labels <= batch->capacity.labels &&
                  shape->samples < batch->capacity.samples);
        for (int64_t position = 0, label = shape->labels; position < sample.length; position++) {
            int64_t token = shape->tokens + position;
            batch->ids[token] = sample_id(sample, position);
            batch->positions[token] = (int32_t)position;
            batch->sample_keys[token] = (int32_t)index;
            if (position > 0 && sample_label(sample, position) != IGNORED_LABEL) {
                batch->label_rows[label] = (int32_t)token - 1;
                batch->targets[label++] = sample_label(sample, position);
            }
        }
        batch->sample_starts[shape->samples + 1] = (int32_t)(shape->tokens + sample.length);
        batch->members[shape->samples] = (Member){index, .labels = {shape->labels, sample.labels}};
    }
    *shape = (BatchShape){shape->tokens + sample.length, shape->samples + 1,
                          shape->labels + sample.labels, size_max(shape->longest, sample.length)};
}

// A batch without arrays only counts.
static void add_row(const Order *order, int64_t row, Batch *batch) {
    const Packing *packing = &order->packing;
    int64_t sides = size_max(order->dataset->sides, 1);
    for (int64_t i = row * sides; !packing->starts && i < (row + 1) * sides; i++)
        add_sample(batch, order->dataset->samples[i], i);
    for (int64_t i = packing->starts ? packing->starts[row] : 0;
         packing->starts && i < packing->starts[row + 1]; i++)
        add_sample(batch, order->dataset->samples[packing->members[i]], packing->members[i]);
}

// counts[value] says how often each value occurs. Frees them.
static int64_t sum_of_largest(int64_t *counts, int64_t largest, int64_t how_many) {
    int64_t sum = 0;
    for (int64_t value = largest; value > 0 && how_many > 0; value--) {
        sum += value * size_min(counts[value], how_many);
        how_many -= counts[value];
    }
    free(counts);
    return sum;
}

BatchShape order_worst_batch(const Order *order, int64_t rows) {
    int64_t largest = 2 * size_max(order->dataset->max_length, order->options.packed_length);
    int64_t *tokens = alloc_zeroed(largest + 1, sizeof(int64_t));
    int64_t *samples = alloc_zeroed(largest + 1, sizeof(int64_t));
    int64_t *labels = alloc_zeroed(largest + 1, sizeof(int64_t));
    int64_t longest = 0;
    for (int64_t row = 0; row < order->packing.rows; row++) {
        Batch one = {0};
        add_row(order, row, &one);
        tokens[one.shape.tokens]++;
        samples[one.shape.samples]++;
        labels[one.shape.labels]++;
        longest = size_max(longest, one.shape.longest);
    }
    return (BatchShape){sum_of_largest(tokens, largest, rows),
                        sum_of_largest(samples, largest, rows),
                        sum_of_largest(labels, largest, rows), longest};
}

void order_fill(Order *order, RowRange rows, Batch *batch) {
    if (order->shuffled && order->shuffled_epoch != rows.epoch) {
        random_permutation(random_bits(random_key(order->options.seed, "order"), rows.epoch),
                           order->shuffled, order->packing.rows);
        order->shuffled_epoch = rows.epoch;
    }
    batch->shape = (BatchShape){0};
    for (int64_t row = rows.first; row < rows.first + rows.count; row++)
        add_row(order, order->shuffled ? order->shuffled[row] : row, batch);
}

BatchShape order_measure(Order *order, RowRange rows) {
    Batch counter = {0};
    order_fill(order, rows, &counter);
    return counter.shape;
}
