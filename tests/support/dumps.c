#include "support/dumps.h"

#include "text/tokenizer.h"

static json_t *dump(const char *path, const char *flags) {
    Run run = firn_run(DATA_COMMAND "'%s' --dump %s", path, flags);
    json_t *samples = parse_lines(text_string(&run.out));
    expect_run(run, 0, "");
    return samples;
}

char *dump_text(const char *path, const char *flags) {
    Tokenizer *tokenizer = tokenizer_open(TEXT_MODEL, &(Error){0});
    json_t *samples = dump(path, flags);
    Text text = {0};
    text_append_string(&text, "");
    for (size_t i = 0; i < json_array_size(samples); i++) {
        const json_t *ids = json_object_get(json_array_get(samples, i), "input_ids");
        const json_t *labels = json_object_get(json_array_get(samples, i), "labels");
        bool inside = false;
        for (size_t j = 0; j < json_array_size(ids); j++) {
            bool trained = json_equal(json_array_get(ids, j), json_array_get(labels, j));
            text_append_string(&text, trained == inside ? "" : trained ? "[" : "]");
            tokenizer_decode(tokenizer, (int32_t)json_integer_value(json_array_get(ids, j)), &text);
            inside = trained;
        }
        text_append_string(&text, inside ? "]\n" : "\n");
    }
    json_decref(samples);
    tokenizer_free(tokenizer);
    return text.bytes;
}

void expect_dump(const char *path, const char *flags, const char *wanted) {
    char *got = dump_text(path, flags);
    assert_string_equal(got, wanted);
    free(got);
}

void expect_same_dump(const char *path, const char *flags, const char *clean_path) {
    json_t *got = dump(path, flags);
    json_t *wanted = dump(clean_path, "");
    assert_true(json_array_size(wanted) > 0);
    if (!json_equal(got, wanted))
        fail_msg("%s gives other tokens than %s:\n%s", path, clean_path, dump_text(path, flags));
    json_decref(got);
    json_decref(wanted);
}

void expect_bad_data(const char *path, const char *phrase) {
    expect_run(firn_run(DATA_COMMAND "%s", path), 2, phrase);
}

const char *scratch_json(const char *name, const char *contents) {
    char *copy = alloc_string(contents);
    for (char *at = copy; (at = strchr(at, '\''));)
        *at = '"';
    const char *path = scratch_file(name, copy);
    free(copy);
    return path;
}
