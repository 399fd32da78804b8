#include "data/joining.h"

#include "base/alloc.h"
#include "data/sample.h"

Joiner joiner_create(int64_t length, SampleSink *sink, void *context) {
    return (Joiner){length, sink, context, alloc_zeroed(length, sizeof(int32_t)),
                    alloc_zeroed(length, sizeof(int32_t))};
}

static void end_row(Joiner *joiner, Text *rows) {
    sample_store(rows, joiner->ids, joiner->labels, joiner->filled);
    joiner->filled = 0;
    joiner->rows++;
}

static bool hand_on(const Joiner *joiner, Text *rows, Error *error) {
    bool ok = joiner->sink(joiner->context, text_string(rows), rows->length, error);
    text_free(rows);
    return ok;
}

bool joiner_add(void *context, const char *bytes, int64_t length, Error *error) {
    Joiner *joiner = context;
    const uint32_t *words = (const uint32_t *)bytes;
    Text rows = {0};
    for (int64_t at = 0; at < length / 4; at += sample_stored_words(words + at)) {
        Sample document = {words + at, sample_stored_length(words + at)};
        joiner->documents++;
        for (int64_t i = 0; i < document.length; i++) {
            joiner->ids[joiner->filled] = sample_id(document, i);
            joiner->labels[joiner->filled++] = sample_label(document, i);
            if (joiner->filled == joiner->length)
                end_row(joiner, &rows);
        }
    }
    return hand_on(joiner, &rows, error);
}

bool joiner_finish(Joiner *joiner, json_t *summary, Error *error) {
    Text rows = {0};
    if (summary && joiner->rows == 0 && joiner->filled > 0)
        end_row(joiner, &rows);
    json_object_set_new(summary, "documents", json_integer(joiner->documents));
    json_object_set_new(summary, "left_over", json_integer(joiner->filled));
    free(joiner->ids);
    free(joiner->labels);
    return summary && hand_on(joiner, &rows, error);
}
