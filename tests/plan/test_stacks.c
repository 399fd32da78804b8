// Plans for PyTorch stacks, against published runs.
#include "support/support.h"

#include "base/random.h"
#include "plan/tune/tune.h"

#define RUNS FIRN_FIXTURES "/runs.csv"

// The planner job of the LUMI campaign: Qwen3-8B's shape, and lengths like its chats'.
static json_t *plan_lumi_job(const char *flags) {
    static const char *data;
    Text lines = {0};
    for (int i = 0; !data && i < 256; i++) {
        text_append_string(&lines, "{\"input_ids\": [1");
        for (int token = i % 50 == 0 ? 3648 : 2540 + (int)(random_bits(7, i) % 250); token > 1;
             token--)
            text_append_string(&lines, ",1");
        text_append_string(&lines, "]}\n");
    }
    data = data ? data : scratch_file("chats.jsonl", lines.bytes);
    text_free(&lines);
    return expect_json(firn_run("plan " FIRN_SOURCE_ROOT
                                "/examples/lumi/planner.yaml --model_name_or_path " FIRN_FIXTURES
                                "/shapes/qwen3-8b --dataset_name %s "
                                "--stack deepspeed --attn_implementation eager --max_length 8192 "
                                "--max_steps 6060 --gradient_checkpointing true --json %s",
                                data, flags));
}

static bool fits(json_t *plan) {
    bool answer = json_is_true(json_object_get(plan, "fits"));
    json_decref(plan);
    return answer;
}

TEST(the_lumi_jobs_failures_are_foreseen) {
    assert_false(
        fits(plan_lumi_job("--per_device_train_batch_size 8 --gradient_accumulation_steps 2")));
    assert_false(fits(plan_lumi_job("--gradient_checkpointing false")));
    json_t *plan = plan_lumi_job("");
    json_t *halved = plan_lumi_job("--max_length 4096");
    assert_int_equal(number_at(plan, "parameters"), 8190735360);
    assert_int_equal(number_at(plan, "trainable_parameters"), 43646976);
    assert_in_range(number_at(plan, "jobs"), 4, 8);
    assert_true(number_at(plan, "step_seconds") < 1.2 * number_at(halved, "step_seconds"));
    assert_true(number_at(json_object_get(plan, "half_length"), "speedup") < 1.2);
    assert_true(fits(plan) && fits(halved));
}

TEST(the_written_files_say_what_was_planned) {
    char *flags = alloc_format("--output %s", scratch_path("files"));
    json_t *plan = plan_lumi_job(flags);
    json_t *again =
        expect_json(firn_run("plan %s --deepspeed %s --site lumi-g --stack deepspeed --json",
                             scratch_path("files/trl.yaml"), scratch_path("files/deepspeed.json")));
    json_t *best = expect_json(firn_run("plan %s --json", scratch_path("files/best.yaml")));
    assert_int_equal(number_at(again, "memory_bytes"), number_at(plan, "memory_bytes"));
    expect_close(number_at(best, "step_seconds"),
                 number_at(json_array_get(json_object_get(plan, "layouts"), 0), "step_seconds"),
                 1e-6);
    json_t *megatron = plan_lumi_job("--stack megatron --tensor_parallel 2 --zero_stage 1");
    expect_contains(json_string_at(json_object_get(megatron, "files"), "megatron.args"),
                    "--micro-batch-size 4\n--global-batch-size 64\n");
    json_decref(plan);
    json_decref(again);
    json_decref(best);
    json_decref(megatron);
    free(flags);
}

TEST(published_runs_are_predicted_and_tuned) {
    RunTable table;
    Error error;
    expect_ok(run_table_read(&table, RUNS, &error), &error);
    Prediction *predictions = runs_predict(&table);
    Score score = runs_score(&table, predictions, NULL);
    assert_true(score.time_error < 0.1 && score.memory_error < 0.1 && score.first_pick > 0.9);
    assert_true(score.called_too_large < 0.02 * (double)score.finished &&
                2 * score.foreseen > score.ooms);
    json_t *replay = tune_replay(&table, predictions, 12);
    size_t i = 0;
    json_t *sweep = NULL;
    json_array_foreach(json_object_get(replay, "sweeps"), i, sweep) {
        assert_true(number_at(sweep, "share_of_best") >= 0.97);
        assert_true(number_at(sweep, "share_of_best") > number_at(sweep, "random_share_of_best"));
    }
    assert_true(i >= 6);
    json_decref(replay);
    free(predictions);
    run_table_free(&table);
}

#define HEADER                                                                                     \
    "source,id,framework,gpu,gpus,layers,hidden,seq_len,micro_batch,status,step_s,mem_gib\n"

TEST(a_tables_results_do_not_change_its_predictions) {
    Run bare =
        firn_run("plan --table %s",
                 scratch_file("bare.csv", HEADER "a,\"1,b\",NeMo,H100,8,96,12288,2048,1,,,\n"));
    Run known =
        firn_run("plan --table %s", scratch_file("known.csv", HEADER
                                                 "a,\"1,b\",NeMo,H100,8,96,12288,2048,1,ok,3,7\n"));
    assert_string_equal(bare.out.bytes, known.out.bytes);
    expect_contains(bare.out.bytes, "source,id,fits,step_s,tok_s_gpu,mem_gib\na,\"1,b\",0,");
    assert_int_equal(bare.err.length, 0);
    expect_run(bare, 0, "");
    expect_run(known, 0, "mean over sources");
    expect_run(firn_run("plan --table %s",
                        scratch_file("bad.csv", HEADER "a,1,NeMo,H100,8,many,12288,2048,1,,,\n")),
               2, "bad.csv:2: layers is \"many\"");
    expect_run(firn_run("plan --table %s", scratch_file("other.csv", "a,b\n1,2\n")), 2, "seq_len");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_lumi_jobs_failures_are_foreseen),
        cmocka_unit_test(the_written_files_say_what_was_planned),
        cmocka_unit_test(published_runs_are_predicted_and_tuned),
        cmocka_unit_test(a_tables_results_do_not_change_its_predictions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
