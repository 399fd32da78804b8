// Whole runs on the kernels that this processor wouldn't choose, against PyTorch's steps.
#include "support/parity.h"

TEST(the_reference_device_matches_pytorch) {
    expect_float32_parity("--device reference");
}

TEST(lower_instruction_sets_match_pytorch) {
    setenv("FIRN_CPU_ISA", "avx2", 1);
    expect_bf16_parity("");
    setenv("FIRN_CPU_ISA", "portable", 1);
    expect_float32_parity("");
    unsetenv("FIRN_CPU_ISA");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_device_matches_pytorch),
        cmocka_unit_test(lower_instruction_sets_match_pytorch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
