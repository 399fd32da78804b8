#include "support/support.h"

TEST(a_profile_lists_the_operations_and_changes_no_result) {
    const char *plain = scratch_path("plain");
    const char *timed = scratch_path("timed");
    expect_run(firn_run(TRAIN_FIXTURE "qwen3_5_moe --output_dir %s", plain), 0, "");
    Run run = firn_run(TRAIN_FIXTURE "qwen3_5_moe --profile --output_dir %s", timed);
    static const char *const phrases[] = {"profile of 5 steps", "\nmatmul, experts ",
                                          "\ndelta_rule_backward ", "\nstep  "};
    for (int i = 0; i < COUNT_OF(phrases); i++)
        expect_contains(text_string(&run.err), phrases[i]);
    assert_null(strstr(text_string(&run.err), "nan"));
    expect_run(run, 0, "");
    expect_same_file(scratch_path("plain/model.safetensors"),
                     scratch_path("timed/model.safetensors"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_profile_lists_the_operations_and_changes_no_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
