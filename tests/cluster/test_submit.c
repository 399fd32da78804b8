// What `firn submit` checks and writes. tests/cluster/slurm.sh runs its chains.
#include "support/support.h"

#include "base/process.h"

#define SUBMIT                                                                                     \
    "submit " MODELS "/run.yaml --dataset_name " SAMPLES " --model_name_or_path " MODELS           \
    "/llama --dry_run --site lumi-g --account project_1 "

TEST(a_script_has_the_sites_binding_and_environment) {
    json_t *result = expect_json(firn_run(
        SUBMIT "--time_limit 1h --max_steps 10000000 --save_total_limit 2 --json --output_dir %s",
        scratch_path("run")));
    static const char *const lines[] = {
        "#SBATCH --partition=standard-g\n", "#SBATCH --gpus-per-node=8\n",
        "#SBATCH --time=1:00:00\n",         "--cpu-bind=mask_cpu:0xfe0",
        "export NCCL_SOCKET_IFNAME=hsn0",   "MIOPEN_USER_DB_PATH"};
    for (int i = 0; i < COUNT_OF(lines); i++)
        expect_contains(json_string_at(result, "script"), lines[i]);
    assert_true((double)json_array_size(json_object_get(result, "jobs")) >=
                    number_at(result, "total_hours") &&
                number_at(result, "total_hours") > 2);
    assert_false(path_is_folder(scratch_path("run")));
    json_decref(result);
}

TEST(runs_that_would_waste_a_job_are_refused) {
    static const char *const cases[][2] = {
        {"--output_dir runs/$SLURM_JOB_ID", "job id"},
        {"--output_dir runs -- python sft.py --output_dir=out-%j", "job id"},
        {"--time_limit 49h", "48h00m"},
        {"--partition small-g --nodes 5", "at most 4"},
        {"--max_memory 1k", "does not fit"},
        {"--time_limit 1h --max_steps 1e7 --save_steps 9e6 --save_interval 0", "Set save_steps to"},
        {"--dataset_name absent.jsonl", "absent.jsonl"},
        {"--account 'a\nb'", "#SBATCH"},
        {"-- python sft.py", "output_dir is missing"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_run(firn_run(SUBMIT "%s", cases[i][0]), 2, cases[i][1]);
    expect_run(firn_run(SUBMIT "--max_steps 1e11 --save_steps 1"), 0, "save_total_limit");
    expect_run(firn_run("status %s", scratch_path("nothing")), 2, "holds no run");
}

// The script's last command is replaced by one that prints its words.
TEST(words_stay_text_in_a_script) {
    const char *word = "a b\"$(touch x)`id`\\\n\r#SBATCH;*";
    Run run = firn_run("submit --dry_run --output_dir '%s' -- srun '%s' it\\s",
                       scratch_path("%s", word), word);
    const char *start = strstr(run.out.bytes, "\nfirn=");
    const char *end = strstr(run.out.bytes, "\nexec >>");
    assert_true(start && end);
    StringList words = {0};
    ProcessResult result;
    string_list_add(&words, "bash");
    string_list_add(&words, "-c");
    string_list_printf(&words, "%.*s\nprintf '<%%s>' %s", (int)(end - start), start,
                       strstr(end, "job \"$run\""));
    assert_true(process_run((ProcessRequest){&words}, &result, &(Error){0}));
    char *wanted = alloc_format("<job><%s><--><srun><%s><it\\s>", scratch_path("%s", word), word);
    assert_string_equal(text_string(&result.out), wanted);
    free(wanted);
    process_result_free(&result);
    string_list_free(&words);
    run_free(&run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_script_has_the_sites_binding_and_environment),
        cmocka_unit_test(runs_that_would_waste_a_job_are_refused),
        cmocka_unit_test(words_stay_text_in_a_script),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
