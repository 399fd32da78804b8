#include "train/metrics.h"

#include "base/alloc.h"
#include "base/files.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static void keep_lines(const Text *old, int64_t step, json_t *addition, Text *kept) {
    int64_t previous = 0;
    for (int64_t at = 0, length = 0; at < old->length; at += length + 1) {
        const char *end = memchr(old->bytes + at, '\n', old->length - at);
        length = end ? end - old->bytes - at : old->length - at;
        json_t *line = json_loadb(old->bytes + at, length, 0, NULL);
        int64_t number = json_integer_value(json_object_get(line, "step"));
        if (number == step && addition)
            json_object_update(line, addition);
        if (number > previous && number <= step) {
            char *text = json_line(line);
            text_printf(kept, "%s\n", text);
            free(text);
            previous = number;
        }
        json_decref(line);
    }
}

bool metrics_open(Metrics *metrics, const char *folder, int64_t step, json_t *addition,
                  Error *error) {
    *metrics = (Metrics){path_join(folder, "metrics.jsonl"), -1};
    Text old = {0};
    Text kept = {0};
    bool ok = !path_is_file(metrics->path) || file_read(metrics->path, &old, error);
    keep_lines(&old, step, addition, &kept);
    ok = ok && file_write(metrics->path, kept.bytes, kept.length, error);
    text_free(&old);
    text_free(&kept);
    if (ok)
        metrics->descriptor = open(metrics->path, O_WRONLY | O_APPEND | O_CLOEXEC);
    return ok;
}

bool metrics_append(Metrics *metrics, const json_t *line, Error *error) {
    char *json = json_line(line);
    char *text = alloc_format("%s\n", json);
    bool ok =
        file_write_all(metrics->descriptor, metrics->path, text, (int64_t)strlen(text), error);
    free(text);
    free(json);
    return ok;
}

void metrics_sync(Metrics *metrics) {
    fsync(metrics->descriptor);
}

void metrics_close(Metrics *metrics) {
    if (metrics->path && metrics->descriptor >= 0)
        close(metrics->descriptor);
    free(metrics->path);
    *metrics = (Metrics){0};
}
