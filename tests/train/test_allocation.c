// No tensor memory is allocated after step 1. The linker sends firn's allocations through here.
#include "support/support.h"

#include "train/trainer.h"

#include <stdatomic.h>

static atomic_llong steps, late_mappings, largest_late_block;

static void note(size_t bytes) {
    if (steps > 0 && (long long)bytes > largest_late_block)
        largest_late_block = (long long)bytes;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
#define WRAP(type, name, parameters, arguments, action)                                            \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        (action);                                                                                  \
        return __real_##name arguments;                                                            \
    }

WRAP(void *, malloc, (size_t size), (size), note(size))
WRAP(void *, calloc, (size_t count, size_t size), (count, size), note((count) * (size)))
WRAP(void *, realloc, (void *old, size_t size), (old, size), note(size))
WRAP(void *, mmap, (void *at, size_t size, int use, int flags, int file, off_t offset),
     (at, size, use, flags, file, offset), late_mappings += steps > 0)
WRAP(bool, metrics_append, (Metrics * metrics, const json_t *line, Error *error),
     (metrics, line, error), steps++)
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// The first step has the two shortest samples, and the held-out ones are longer than any other.
TEST(steps_evaluations_and_saves_allocate_no_tensors) {
    scratch_file("wide/config.json",
                 "{\"model_type\": \"qwen3\", \"vocab_size\": 30000, \"hidden_size\": 64, "
                 "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"head_dim\": 16, "
                 "\"intermediate_size\": 96}");
    Text data = {0};
    for (int length = 2; length < 200; length += 33) {
        for (int i = 0; i < length; i++)
            text_printf(&data, "%s%d", i ? ", " : "{\"input_ids\": [", i);
        text_append_string(&data, "]}\n");
    }
    const char *const flags[][2] = {{"model_name_or_path", scratch_path("wide")},
                                    {"dataset_name", scratch_file("growing.jsonl", data.bytes)},
                                    {"output_dir", scratch_path("run")},
                                    {"eval_dataset_name", SAMPLES},
                                    {"from_scratch", "true"},
                                    {"per_device_train_batch_size", "2"},
                                    {"shuffle_dataset", "false"},
                                    {"max_steps", "4"},
                                    {"logging_steps", "1"},
                                    {"eval_steps", "3"},
                                    {"save_steps", "2"}};
    Settings settings;
    Error error;
    json_t *result = NULL;
    settings_defaults(&settings);
    for (int i = 0; i < COUNT_OF(flags); i++)
        expect_ok(settings_set(&settings, flags[i][0], flags[i][1], &error), &error);
    Mesh mesh = mesh_alone();
    expect_ok(train_run(&settings, &mesh, &result, &error), &error);
    assert_int_equal(steps, 4);
    assert_int_equal(late_mappings, 0);
    // The block in which files are written; the embedding alone is twice as large.
    assert_in_range(largest_late_block, 1, 4 << 20);
    json_t *lines = read_lines(scratch_path("run/metrics.jsonl"));
    assert_true(number_at(json_array_get(lines, 0), "memory_bytes") ==
                number_at(json_array_get(lines, 3), "memory_bytes"));
    json_decref(lines);
    json_decref(result);
    settings_free(&settings);
    text_free(&data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_evaluations_and_saves_allocate_no_tensors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
