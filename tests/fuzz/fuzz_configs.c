// The input as a run file, a model's and an adapter's config, a site and a table of runs.
#include "fuzz.h"

#include "base/settings.h"
#include "formats/adapter_config.h"
#include "formats/model_config.h"
#include "plan/torch/runs.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *folder = fuzz_write("config.json", data, size);
    char *path = path_join(fuzz_write(ADAPTER_CONFIG_FILE, data, size), "config.json");
    Error error;
    Settings settings;
    ModelConfig model;
    AdapterConfig adapter;
    settings_parse(&settings, 1, &path, &error);
    model_config_read(&model, folder, &error);
    adapter_config_read(&adapter, folder, &error);
    Site site;
    RunTable table;
    site_open(&site, path, &error);
    site_close(&site);
    if (run_table_read(&table, path, &error))
        free(runs_predict(&table));
    run_table_free(&table);
    settings_free(&settings);
    model_config_free(&model);
    adapter_config_free(&adapter);
    free(path);
    return 0;
}
