// Reads a data file to its end, and labels every record.
#pragma once

#include "fuzz.h"

#include "data/labelling.h"

static inline void fuzz_records(const char *name, const uint8_t *data, size_t size) {
    static Settings settings;
    static Columns columns;
    static Codec codec;
    static Recipe recipe = {&settings, &codec, &columns, 300};
    static Labeller labeller = {&recipe};
    Error error;
    if (!codec.tokenizer) {
        settings_defaults(&settings);
        columns_create(&columns, &settings, &error);
        codec.tokenizer = tokenizer_open_bytes();
        codec.template = chat_template_open_builtin(codec.tokenizer, &error);
    }
    static const char *const units[] = {"line", "paragraph", "document"};
    settings_set(&settings, "sample_by", units[size % 3], &error);
    char *path = path_join(fuzz_write(name, data, size), name);
    Reader reader;
    Text bytes = {0};
    Text samples = {0};
    bool ok = reader_open(&reader, path, &settings, &columns, &error);
    for (RawRecord record;
         ok && reader_next(&reader, &record, &bytes, &error) && record.kind != RECORD_END;) {
        labeller_run(&labeller, &record, text_string(&bytes), &samples, &error);
        json_decref(record.cells);
        text_truncate(&bytes, 0);
        text_truncate(&samples, 0);
    }
    reader_close(&reader);
    text_free(&bytes);
    text_free(&samples);
    free(path);
}
