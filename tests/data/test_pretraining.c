// Documents joined and cut into rows.
#include "support/support.h"

#define ROWS                                                                                       \
    "data --objective pretrain --from_scratch --dump --model_name_or_path " FIRN_SOURCE_ROOT       \
    "/examples/pretrain/laptop "

// The ids of all rows, with a | after each, and 256, the end of a document, as $.
static void expect_rows(const char *file, const char *contents, int length, const char *wanted) {
    Run run =
        firn_run(ROWS "--dataset_name %s --max_length %d", scratch_file(file, contents), length);
    json_t *rows = parse_lines(text_string(&run.out));
    Text got = {0};
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *ids = json_object_get(json_array_get(rows, i), "input_ids");
        const json_t *labels = json_object_get(json_array_get(rows, i), "labels");
        for (size_t j = 0; j < json_array_size(ids); j++) {
            json_int_t id = json_integer_value(json_array_get(ids, j));
            text_printf(&got, "%c", id == 256 ? '$' : (char)id);
            assert_true(j == 0 || json_integer_value(json_array_get(labels, j)) == id);
        }
        text_append_string(&got, "|");
    }
    expect_run(run, 0, "");
    assert_string_equal(text_string(&got), wanted);
    text_free(&got);
    json_decref(rows);
}

TEST(documents_are_joined_and_the_rest_is_left_out) {
    expect_rows("a.txt", "snow\nbecomes firn\nice\n", 5, "snow$|becom|es fi|rn$ic|");
    expect_rows("a.txt", "snow\nbecomes firn\nice\n", 11, "snow$become|s firn$ice$|");
    expect_rows("a.fasta", ">one\nMKV\nLA\n>two\nGG\n", 3, "MKV|LA$|GG$|");
}

TEST(ids_get_no_end_token_and_a_single_one_counts) {
    expect_rows(
        "ids.jsonl",
        "{\"input_ids\": [97, 98, 99]}\n{\"input_ids\": [100]}\n{\"input_ids\": [101, 102]}\n", 2,
        "ab|cd|ef|");
}

TEST(less_than_a_row_is_still_trained) {
    expect_rows("short.txt", "firn\n", 100, "firn$|");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(documents_are_joined_and_the_rest_is_left_out),
        cmocka_unit_test(ids_get_no_end_token_and_a_single_one_counts),
        cmocka_unit_test(less_than_a_row_is_still_trained),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
