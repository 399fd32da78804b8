#include "train/feed.h"

#include "base/alloc.h"
#include "base/console.h"
#include "train/stop.h"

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
    *feed = (Feed){0};
}

static void issue(const Feed *feed, Engine *engine, const Batch *batch, uint64_t dropout_key) {
    Device *device = engine->device;
    Pass pass = pass_begin(device, engine->model->type, batch);
    pass.keeping = !feed->trains ? KEEP_NOTHING : engine->recomputes ? KEEP_INPUTS : KEEP_ALL;
    pass.drops = feed->trains;
    pass.dropout_key = dropout_key;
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
    if (feed->trains)
        model_backward(engine->model, &pass, &engine->tape, loss.d_hidden);
    pass_end(&pass);
}

void feed_rehearse(const Feed *feed, Engine *engine) {
    if (feed->order)
        issue(feed, engine, &(Batch){.shape = feed->worst}, 0);
}

static bool run_batch(Feed *feed, Engine *engine, RowRange rows, float weight, uint64_t dropout_key,
                      FeedTotals *totals, Error *error) {
    if (stop_requested())
        return stop_fail(error);
    if (!feed->losses) { // only now is the worst batch known to fit
        batch_create(&feed->batch, feed->worst);
        feed->weights = alloc_zeroed(feed->worst.labels, sizeof *feed->weights);
        feed->losses = alloc_zeroed(feed->worst.labels, sizeof *feed->losses);
    }
    order_fill(feed->order, rows, &feed->batch);
    BatchShape shape = feed->batch.shape;
    for (int64_t i = 0; i < shape.labels; i++)
        feed->weights[i] = weight;
    issue(feed, engine, &feed->batch, dropout_key);
    if (!stream_wait(engine->stream, error))
        return false;
    for (int64_t i = 0; i < shape.labels; i++)
        totals->loss += feed->losses[i];
    totals->tokens += shape.tokens;
    totals->labels += shape.labels;
    return true;
}

bool feed_run(Feed *feed, Engine *engine, RowRange rows, uint64_t dropout_key, FeedTotals *totals,
              Error *error) {
    float weight = 1 / (float)order_measure(feed->order, rows).labels;
    for (int64_t done = 0; done < rows.count; done += feed->batch_rows) {
        RowRange batch = {rows.epoch, rows.first + done,
                          size_min(feed->batch_rows, rows.count - done)};
        if (!run_batch(feed, engine, batch, weight, dropout_key, totals, error))
            return false;
    }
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
