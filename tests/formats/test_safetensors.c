#include "support/support.h"

#include "formats/safetensors.h"

static bool count_up(void *context, int64_t index, int64_t first_byte, int64_t size, void *out,
                     Error *error) {
    (void)context, (void)error;
    for (int64_t i = 0; i < size / 4; i++)
        ((float *)out)[i] = (float)(100 * index + (first_byte >> 2) + i);
    return true;
}

static bool write_set(TensorSet set, Error *error) {
    bool ok = tensor_set_begin(&set, error);
    for (int file = tensor_set_files(&set) - 1; ok && file >= 0; file--)
        ok = tensor_set_write_file(&set, file, error);
    return ok && tensor_set_end(&set, error);
}

TEST(shards_read_back_and_replace_an_earlier_file) {
    const StoredTensor tensors[] = {{"a", "F32", {2, {2, 3}}, 24},
                                    {"b", "F32", {1, {2000000}}, 8000000}};
    const char *folder = scratch_path("shards");
    TensorFiles files = {0};
    Error error;
    float value = 0;
    expect_ok(
        folder_create(folder, &error) &&
            write_set((TensorSet){folder, "model", tensors, 1, count_up}, &error) &&
            write_set((TensorSet){folder, "model", tensors, 2, count_up, NULL, 100}, &error) &&
            tensor_files_open(&files, folder, "model", &error),
        &error);
    assert_true(files.shard_count == 2 && !folder_has_file(folder, "model.safetensors"));
    expect_ok(
        stored_tensor_read(tensor_files_find(&files, "b"), 1999999, 1, TYPE_F32, &value, &error),
        &error);
    assert_true(value == 2000099);
    tensor_files_close(&files);
}

TEST(headers_that_lie_are_refused) {
    static const char *const entries[] = {
        "\"dtype\": \"F32\", \"shape\": [3], \"data_offsets\": [0, 8]",
        "\"dtype\": \"F32\", \"shape\": [4], \"data_offsets\": [0, 16]",
        "\"dtype\": \"F32\", \"shape\": [-2], \"data_offsets\": [8, 0]",
        "\"dtype\": \"F32\", \"shape\": [4294967296, 4294967296], \"data_offsets\": [0, 0]",
        "\"shape\": [2], \"data_offsets\": [0, 8]"};
    for (int i = 0; i < COUNT_OF(entries); i++) {
        Text file = {0};
        text_printf(&file, "12345678{\"a\": {%s}}12345678", entries[i]);
        memcpy(file.bytes, &(int64_t){file.length - 16}, 8);
        scratch_bytes("lying/model.safetensors", file.bytes, file.length);
        TensorFiles files;
        Error error;
        assert_false(tensor_files_open(&files, scratch_path("lying"), "model", &error));
        expect_contains(error.message, "lying/model.safetensors");
        text_free(&file);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_read_back_and_replace_an_earlier_file),
        cmocka_unit_test(headers_that_lie_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
