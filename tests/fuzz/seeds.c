// Runs a fuzz target on each file of the folder that it is given.
#include "support/support.h"

#include "fuzz/fuzz.h"

static const char *folder;

TEST(every_seed_is_read_without_a_fault) {
    StringList names = {0};
    assert_true(folder_list(folder, &names, &(Error){0}) && names.count > 0);
    setenv("FIRN_FUZZ_FOLDER", scratch_path("."), 1);
    for (int64_t i = 0; i < names.count; i++) {
        char *path = path_join(folder, names.items[i]);
        Text seed = {0};
        assert_true(file_read(path, &seed, &(Error){0}));
        assert_int_equal(LLVMFuzzerTestOneInput((const uint8_t *)text_string(&seed), seed.length),
                         0);
        text_free(&seed);
        free(path);
    }
    string_list_free(&names);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_seed_is_read_without_a_fault)};
    folder = arguments[count - 1];
    return cmocka_run_group_tests(tests, NULL, NULL);
}
