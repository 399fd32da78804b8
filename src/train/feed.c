#include "train/feed.h"

#include "base/alloc.h"
#include "base/console.h"
#include "train/stop.h"

#include <math.h>

void feed_create(Feed *feed, const Dataset *dataset, OrderOptions options, int64_t batch_rows,
                 bool trains) {
    *feed = (Feed){.batch_rows = batch_rows, .trains = trains};
    if (!dataset)
        return;
    feed->order = order_create(dataset, options);
    feed->worst = order_worst_batch(feed->order, batch_rows);
}

void feed_free(Feed *feed) {
    order_free(feed->order);
    batch_free(&feed->batch);
    free(feed->weights);
    free(feed->losses);
    free(feed->routing);
    free(feed->routing_sums);
    *feed = (Feed){0};
}

// What is the same for all micro-batches of a step.
typedef struct {
    float label_weight, balance_weight;
    uint64_t dropout_key;
} Goal;

static int64_t routing_rows(const Feed *feed, const Engine *engine) {
    return feed->trains ? engine->model->sparse_layers : 0;
}

static int64_t routing_cols(const Engine *engine) {
    return engine->model->config->experts.count + 1;
}

static void issue(const Feed *feed, Engine *engine, const Batch *batch, Goal goal) {
    Device *device = engine->device;
    Pass pass = pass_begin(device, engine->model->type, batch);
    pass.keeping = !feed->trains ? KEEP_NOTHING : engine->recomputes ? KEEP_INPUTS : KEEP_ALL;
    pass.drops = feed->trains;
    pass.dropout_key = goal.dropout_key;
    pass.balance_weight = goal.balance_weight;
    if (routing_rows(feed, engine) > 0)
        pass.routing = device_take(device, MEMORY_INPUTS, TYPE_F32, routing_rows(feed, engine),
                                   routing_cols(engine));
    HeadLoss loss = {.hidden = model_forward(engine->model, &pass, &engine->tape),
                     .losses = device_take(device, MEMORY_INPUTS, TYPE_F32, pass.shape.labels, 1)};
    if (feed->trains) {
        loss.weights = device_take(device, MEMORY_INPUTS, TYPE_F32, pass.shape.labels, 1);
        loss.d_hidden =
            device_take(device, MEMORY_SAVED, TYPE_F32, loss.hidden.rows, loss.hidden.cols);
        op_upload(pass.stream, (UploadArgs){loss.weights, feed->weights});
    }
    head_loss(engine->model, &pass, loss);
    op_download(pass.stream, (DownloadArgs){feed->losses, loss.losses});
    if (tensor_exists(pass.routing))
        op_download(pass.stream, (DownloadArgs){feed->routing, pass.routing});
    if (feed->trains)
        model_backward(engine->model, &pass, &engine->tape, loss.d_hidden);
    pass_end(&pass);
}

void feed_rehearse(const Feed *feed, Engine *engine) {
    if (feed->order)
        issue(feed, engine, &(Batch){.shape = feed->worst}, (Goal){0});
}

static bool run_batch(Feed *feed, Engine *engine, RowRange rows, Goal goal, FeedTotals *totals,
                      Error *error) {
    if (stop_requested())
        return stop_fail(error);
    order_fill(feed->order, rows, &feed->batch);
    BatchShape shape = feed->batch.shape;
    for (int64_t i = 0; i < shape.labels; i++)
        feed->weights[i] = goal.label_weight;
    issue(feed, engine, &feed->batch, goal);
    if (!stream_wait(engine->stream, error))
        return false;
    for (int64_t i = 0; i < shape.labels; i++)
        totals->loss += feed->losses[i];
    for (int64_t i = 0; i < routing_rows(feed, engine) * routing_cols(engine); i++)
        feed->routing_sums[i] += feed->routing[i];
    totals->tokens += shape.tokens;
    totals->labels += shape.labels;
    return true;
}

static void summarise_routing(const Feed *feed, const Engine *engine, double tokens,
                              FeedTotals *totals) {
    const ExpertsConfig *experts = &engine->model->config->experts;
    int64_t layers = routing_rows(feed, engine);
    for (int64_t layer = 0; layer < layers; layer++) {
        const double *sums = feed->routing_sums + layer * routing_cols(engine);
        totals->balance += sums[experts->count] / tokens / (double)layers;
        for (int64_t expert = 0; expert < experts->count; expert++) {
            totals->busiest_load =
                fmax(totals->busiest_load,
                     sums[expert] * (double)experts->count / (double)experts->top / tokens);
            totals->idle_experts += sums[expert] == 0;
        }
    }
}

bool feed_run(Feed *feed, Engine *engine, RowRange rows, uint64_t dropout_key, FeedTotals *totals,
              Error *error) {
    int64_t routing_count = routing_rows(feed, engine) * routing_cols(engine);
    if (!feed->losses) { // only now is the worst batch known to fit
        batch_create(&feed->batch, feed->worst);
        feed->weights = alloc_zeroed(feed->worst.labels, sizeof *feed->weights);
        feed->losses = alloc_zeroed(feed->worst.labels, sizeof *feed->losses);
        feed->routing = alloc_zeroed(routing_count, sizeof *feed->routing);
        feed->routing_sums = alloc_zeroed(routing_count, sizeof *feed->routing_sums);
    }
    memset(feed->routing_sums, 0, routing_count * sizeof *feed->routing_sums);
    BatchShape all = order_measure(feed->order, rows);
    Goal goal = {1 / (float)all.labels,
                 (float)(feed->balance_weight /
                         (double)(all.tokens * size_max(engine->model->sparse_layers, 1))),
                 dropout_key};
    for (int64_t done = 0; done < rows.count; done += feed->batch_rows) {
        RowRange batch = {rows.epoch, rows.first + done,
                          size_min(feed->batch_rows, rows.count - done)};
        if (!run_batch(feed, engine, batch, goal, totals, error))
            return false;
    }
    summarise_routing(feed, engine, (double)all.tokens, totals);
    return true;
}

bool feed_evaluate(Feed *feed, Engine *engine, FeedTotals *totals, Error *error) {
    int64_t rows = order_rows(feed->order);
    Progress progress = {0};
    bool ok = true;
    *totals = (FeedTotals){0};
    for (int64_t first = 0; ok && first < rows; first += feed->batch_rows) {
        progress_show(&progress, (double)first / (double)rows, false, "evaluating %s of %s",
                      label_count(first).text, label_count(rows).text);
        ok = feed_run(feed, engine, (RowRange){0, first, size_min(feed->batch_rows, rows - first)},
                      0, totals, error);
    }
    progress_end(&progress);
    return ok;
}
