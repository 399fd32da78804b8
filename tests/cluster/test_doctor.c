// `firn doctor` on logs, run folders and job scripts.
#include "support/support.h"

#include "base/process.h"

#include <stdio.h>

#define LOGS FIRN_FIXTURES "/logs"

static json_t *examine(const char *log, const char *flags) {
    return expect_json(firn_run("doctor %s --json %s", scratch_file("slurm.out", log), flags));
}

static void expect_cause(json_t *verdict, const char *cause) {
    assert_string_equal(json_string_at(verdict, "cause"), cause);
    json_decref(verdict);
}

// As name=value, without spaces in the values.
static void list_findings(const json_t *verdict, Text *others, Text *figures) {
    size_t i = 0;
    const json_t *finding = NULL;
    json_array_foreach(json_object_get(verdict, "findings"), i, finding) {
        const char *name = NULL;
        json_t *value = NULL;
        if (i > 0)
            text_printf(others, "%s%s", i > 1 ? "," : "", json_string_at(finding, "id"));
        assert_true(strlen(json_string_at(finding, "evidence")) > 10 &&
                    strlen(json_string_at(finding, "fix")) > 10);
        json_object_foreach(json_object_get(finding, "figures"), name, value) {
            char *text = json_line(value);
            text_printf(figures, " %s=", name);
            for (const char *at = text; *at; at++)
                text_append(figures, at, !strchr(" \"", *at));
            free(text);
        }
    }
}

TEST(every_log_gets_its_cause_and_figures) {
    Text table = {0};
    int count = 0;
    assert_true(file_read(LOGS "/expected.tsv", &table, &(Error){0}));
    char *rest = NULL;
    for (char *line = strtok_r(table.bytes, "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest)) {
        char cells[4][256];
        if (*line == '#' || sscanf(line, "%255[^\t]\t%255[^\t]\t%255[^\t]\t%255[^\t]", cells[0],
                                   cells[1], cells[2], cells[3]) != 4)
            continue;
        char *path = path_join(LOGS, cells[0]);
        Text log = {0};
        Text others = {0};
        Text figures = {0};
        print_message("%s\n", cells[0]);
        assert_true(file_read(path, &log, &(Error){0}));
        json_t *verdict = examine(log.bytes, "");
        list_findings(verdict, &others, &figures);
        expect_cause(verdict, cells[1]);
        assert_string_equal(others.length ? others.bytes : "-", cells[2]);
        char *more = NULL;
        for (char *figure = strtok_r(cells[3], " -", &more); figure && *figure != '>';
             figure = strtok_r(NULL, " ", &more))
            expect_contains(text_string(&figures), figure);
        count++;
        text_free(&log);
        text_free(&others);
        text_free(&figures);
        free(path);
    }
    assert_int_equal(count, 43);
    text_free(&table);
}

#define BAR(step, rate) "\r  1%|#  | " #step "/900 [10:00<1:00:00, " #rate "s/it]"
#define OOM                                                                                        \
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "   \
    "capacity of 79.14 GiB of which 1.00 GiB is free. Of the allocated memory 76.00 GiB is "       \
    "allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but unallocated.\n"
#define LIMIT                                                                                      \
    "\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT "     \
    "***\n"
#define SAVED "\nSaving model checkpoint to out/checkpoint-400\n"
#define WATCHDOG                                                                                   \
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, " \
    "Timeout(ms)=600000)\n"
#define MEGATRON(step, loss)                                                                       \
    " iteration      " #step "/    900 | elapsed time per iteration (ms): 100.0 | lm loss: " #loss \
    " |\n"

TEST(the_course_of_a_job_decides) {
    static const char *const cases[][2] = {
        {BAR(5, 1) OOM BAR(20, 1), "none"}, // it was caught
        {BAR(5, 1) WATCHDOG OOM, "oom-pressure"},
        {BAR(5, 1) "\nTraceback (most recent call last):\nKeyError: 'text'\n" WATCHDOG, "unknown"},
        {BAR(450, 1) SAVED LIMIT "E failed (exitcode: -9) local_rank: 0\n", "time-limit"},
        {BAR(450, 1) SAVED LIMIT BAR(0, 1) BAR(401, 1) BAR(500, 1), "none"},
        {BAR(450, 1) SAVED LIMIT BAR(0, 1) BAR(1, 1), "restart-from-zero"},
        {BAR(450, 1) SAVED LIMIT "Loading model from out/checkpoint-400.\n" OOM, "oom-on-resume"},
        {"Loading model from out/checkpoint-400.\n" BAR(0, 1) BAR(401, 1) BAR(402, 1) OOM,
         "oom-pressure"},
        {BAR(9, 1) "\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to "
                   "SIGNAL Terminated ***\nsrun: error: n1: task 0: Killed\n",
         "none"},
        {BAR(9, 1) "\nsrun: error: n1: task 0: Exited with exit code 1\n", "unknown"},
        {BAR(9, 1) "{'loss': '1.2', 'grad_norm': '0.3'}\n{'loss': '0', 'grad_norm': 'nan'}\n",
         "loss-diverged"},
        {MEGATRON(400, 2.1) "successfully saved checkpoint at iteration     400\n" LIMIT
                            "could not find the metadata file x\n" MEGATRON(10, 9.1),
         "restart-from-zero"},
        {MEGATRON(10, 2.1) MEGATRON(20, nan), "loss-diverged"},
        {"hello\n", "unknown"},
        {"", "unknown"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        print_message("%d\n", i);
        expect_cause(examine(cases[i][0], ""), cases[i][1]);
    }
    expect_cause(examine(BAR(30, 100), "--time_limit 24:00:00"), "eta-exceeds-limit");
    expect_cause(examine(BAR(30, 100), "--time_limit 26h"), "none");
}

TEST(a_line_is_found_wherever_a_piece_of_the_file_ends) {
    for (int before = (1 << 18) - 300; before < (1 << 18) + 10; before += 37) {
        Text log = {0};
        text_printf(&log, "%*s\n%s", before, "", OOM);
        expect_cause(examine(log.bytes, ""), "oom-pressure");
        text_free(&log);
    }
}

TEST(firns_own_runs_are_understood) {
    const char *run = scratch_path("run");
    Run trained = firn_run(TRAIN_FIXTURE "gpt2 --output_dir %s", run);
    Run diverged = firn_run(TRAIN_FIXTURE "gpt2 --learning_rate 1e30 --output_dir %s",
                            scratch_path("diverged"));
    Run large =
        firn_run(TRAIN_FIXTURE "gpt2 --max_memory 1k --output_dir %s", scratch_path("large"));
    expect_cause(examine(trained.err.bytes, ""), "none");
    expect_cause(examine(diverged.err.bytes, ""), "loss-diverged");
    expect_cause(examine(large.err.bytes, ""), "oom-pressure");
    expect_cause(expect_json(firn_run("doctor --json %s", run)), "none");
    scratch_file(
        "theirs/checkpoint-5/trainer_state.json",
        "{\"global_step\": 5, \"max_steps\": 9, \"log_history\": [{\"step\": 5, \"loss\": NaN}]}");
    expect_cause(expect_json(firn_run("doctor %s --json", scratch_path("theirs"))),
                 "loss-diverged");
    scratch_file("theirs/checkpoint-7/model.safetensors", "");
    expect_run(firn_run("doctor %s", scratch_path("absent")), 2, "cannot read");
    run_free(&trained);
    run_free(&diverged);
    run_free(&large);
}

TEST(a_job_script_is_warned_beforehand) {
    expect_cause(examine("#!/bin/bash\nsrun python sft.py --output_dir out/$SLURM_JOB_ID\n", ""),
                 "restart-from-zero");
    expect_cause(
        examine("#!/bin/bash\n#SBATCH --signal=B:USR1@60\ntrap save USR1\nsrun python sft.py\n",
                ""),
        "time-limit");
    expect_cause(examine("#!/bin/bash\n#SBATCH --output=%j.log\n# --output_dir $SLURM_JOB_ID\nsrun "
                         "python sft.py --output_dir out\n",
                         ""),
                 "none");
    Run own =
        firn_run("submit --site lumi-g --account a --output_dir out --dry_run -- python sft.py");
    expect_cause(examine(own.out.bytes, ""), "none");
    run_free(&own);
}

TEST(rules_can_be_added) {
    char *flags = alloc_format(
        "--rules %s",
        scratch_file(
            "rules.yaml",
            "causes: {licence: {summary: No licence is free., fix: Ask for another one.}}\n"
            "rules: [{cause: licence, contains: FLEXlm, pattern: 'error (?<code>\\d+)'}]\n"));
    expect_cause(examine("FLEXlm error 4\n", flags), "licence");
    expect_run(firn_run("doctor x --rules %s",
                        scratch_file("bad.yaml",
                                     "rules: [{cause: host-oom, contains: word, pattern: '('}]")),
               2, "bad.yaml: rules: number 1");
    free(flags);
}

TEST(following_ends_with_the_job) {
    const char *path = scratch_file("growing.log", BAR(5, 1));
    Run run = firn_start("doctor %s --follow --json", path);
    process_sleep(0.2);
    FILE *log = fopen(path, "ae");
    assert_non_null(log);
    fputs(BAR(6, 1) LIMIT, log);
    fclose(log);
    firn_wait(&run);
    expect_cause(expect_json(run), "time-limit");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_log_gets_its_cause_and_figures),
        cmocka_unit_test(the_course_of_a_job_decides),
        cmocka_unit_test(a_line_is_found_wherever_a_piece_of_the_file_ends),
        cmocka_unit_test(firns_own_runs_are_understood),
        cmocka_unit_test(a_job_script_is_warned_beforehand),
        cmocka_unit_test(rules_can_be_added),
        cmocka_unit_test(following_ends_with_the_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
