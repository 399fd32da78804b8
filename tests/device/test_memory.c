#include "support/support.h"

#include "device/reference/host.h"

TEST(a_jobs_control_group_limits_the_free_memory) {
    scratch_file("root/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
    assert_int_equal(host_free_bytes_under(scratch_path("root")), 8000 * 1024);
    scratch_file("root/proc/self/cgroup", "0::/slurm/job/step\n");
    scratch_file("root/sys/fs/cgroup/slurm/job/step/memory.max", "max\n");
    scratch_file("root/sys/fs/cgroup/slurm/job/memory.max", "5000\n");
    scratch_file("root/sys/fs/cgroup/slurm/job/memory.current", "3000\n");
    scratch_file("root/sys/fs/cgroup/slurm/job/memory.stat", "anon 1\ninactive_file 700\n");
    assert_int_equal(host_free_bytes_under(scratch_path("root")), 2700);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_jobs_control_group_limits_the_free_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
