#include "deliver/evaluation.h"

#include <math.h>

static void rehearse(Engine *engine, void *feed) {
    feed_rehearse(feed, engine);
}

static bool open_data(Splits *splits, const Settings *settings, const Codec *codec,
                      const ModelConfig *config, Error *error) {
    ModelLimits limits = {config->vocabulary, config->position_limit};
    Settings chosen = *settings;
    if (settings->eval_dataset_name) {
        chosen.dataset_name = settings->eval_dataset_name;
        chosen.eval_dataset_name = NULL;
    }
    return splits_open(splits, &chosen, codec, limits, error) &&
           splits_check(splits, &chosen, limits, error);
}

bool evaluation_run(const Settings *settings, FeedTotals *totals, Error *error) {
    ModelSource source;
    Codec codec = {0};
    Splits splits = {0};
    Feed feed = {0};
    Engine engine = {0};
    bool ok = source_open(&source, settings, HUB_WEIGHTS, error) &&
              codec_open(&codec, settings, source.folder, source.adapter_folder, error) &&
              open_data(&splits, settings, &codec, &source.config, error);
    if (ok) {
        feed_create(&feed, splits.held_out ? splits.held_out : splits.train, (OrderOptions){0},
                    settings->per_device_eval_batch_size, false);
        EngineWork work = {.bf16 = settings->bf16,
                           .positions = feed.worst.longest,
                           .rehearse = rehearse,
                           .context = &feed};
        ok = engine_plan(&engine, &source, settings, work, error);
    }
    if (ok)
        engine_describe(&engine);
    ok = ok && engine_start(&engine, settings->seed, false, error) &&
         feed_evaluate(&feed, &engine, totals, error) &&
         (isfinite(totals->loss) ||
          fail_runtime(error, "the loss is not finite. Check the weights in %s.", source.folder));
    engine_close(&engine);
    feed_free(&feed);
    splits_free(&splits);
    codec_free(&codec);
    source_close(&source);
    return ok;
}
