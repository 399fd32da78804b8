// firn synth against servers that answer, throttle, fail and hang.
#include "support/support.h"

#include "base/process.h"
#include "support/chat_server.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#define KEY "sk-0123456789abcdefghij"
#define TEACHER "teacher: {model: t}\n"
#define DEBATE                                                                                     \
    "advocate: {model: a, temperature: 0.5, max_tokens: 9, extra: {top_k: 3, x: {y: false}}}\n"    \
    "critic: {model: c, user: '{{advocate}}', column: Objection}\n"                                \
    "teacher:\n  model: t\n  system: 'Reply as {\"a\": {\"b\": 1}}'\n"                             \
    "  user: |\n    {{ prompt }}|{{ advocate }}|{{ critic }}\n"

static ChatServer *server;
static const char *roles_path, *seeds_path, *output_path;
static atomic_int in_flight, most_in_flight, answers_left, hanging;

static void prepare(ChatHandler *handler, const char *roles, const char *seeds) {
    static int count;
    server = chat_server_start(handler);
    roles_path = scratch_file("roles.yaml", roles);
    seeds_path = scratch_file("seeds.jsonl", seeds);
    output_path = scratch_path("output-%d/records.jsonl", count++);
    setenv("SYNTH_KEY", KEY, 1);
}

// Each prompt comes twice.
static void write_seeds(int count) {
    Text seeds = {0};
    for (int i = 0; i < count; i++)
        text_printf(&seeds, "{\"prompt\": \"q%d\"}\n", i / 2);
    scratch_file("seeds.jsonl", text_string(&seeds));
    text_free(&seeds);
}

static Run start(const char *flags) {
    return firn_start("synth --dataset_name %s --roles %s --output %s --base_url %s --json "
                      "--api_key_env SYNTH_KEY %s",
                      seeds_path, roles_path, output_path, chat_server_url(server), flags);
}

static Run finish(Run run) {
    firn_wait(&run);
    assert_null(strstr(text_string(&run.err), "0123456789"));
    return run;
}

static Run synth(const char *flags) {
    return finish(start(flags));
}

static void expect_counts(Run run, int written, int failed) {
    json_t *result = expect_json(run);
    assert_int_equal(number_at(result, "written"), written);
    assert_int_equal(number_at(result, "failed"), failed);
    json_decref(result);
}

static size_t stop_server(void) {
    json_t *log = chat_server_stop(server);
    size_t requests = json_array_size(log);
    json_decref(log);
    return requests;
}

static void expect_line(const json_t *value, const char *wanted) {
    char *line = json_line(value);
    for (char *quote = strchr(line, '"'); quote; quote = strchr(quote, '"'))
        *quote = '\'';
    assert_string_equal(line, wanted);
    free(line);
}

static const json_t *member(const json_t *list, size_t index, const char *key) {
    return json_object_get(json_array_get(list, index), key);
}

static const char *content_of(const json_t *records, size_t record, size_t message) {
    return json_string_value(member(member(records, record, "messages"), message, "content"));
}

static void expect_each_once(json_t *records, int count) {
    uint64_t seen = 0;
    assert_int_equal(json_array_size(records), count);
    for (int i = 0; i < count; i++) {
        int64_t seed = json_integer_at(member(records, i, "synth"), "seed");
        char *answer = alloc_format("t(q%d)", (int)seed / 2);
        assert_string_equal(content_of(records, i, 1), answer);
        free(answer);
        seen |= (uint64_t)1 << seed;
    }
    assert_int_equal(seen, ((uint64_t)1 << count) - 1);
    json_decref(records);
}

static void echo(const ChatRequest *request) {
    char *answer = alloc_format("%s(%s)", request->model, request->question);
    chat_answer(request, answer, "stop");
    free(answer);
}

TEST(a_debate_uses_stored_answers_and_leaves_text_as_text) {
    prepare(echo, DEBATE,
            "{\"prompt\": \"{{ critic }} %s\"}\n"
            "{\"prompt\": \"q\", \"advocate\": \"yes\", \"objection\": \"{{ prompt }}\"}\n");
    expect_counts(synth("--concurrency 1"), 2, 0);
    json_t *records = read_lines(output_path);
    assert_string_equal(content_of(records, 0, 0), "Reply as {\"a\": {\"b\": 1}}");
    assert_string_equal(content_of(records, 0, 2),
                        "t({{ critic }} %s|a({{ critic }} %s)|c(a({{ critic }} %s)))");
    assert_string_equal(content_of(records, 1, 1), "q|yes|{{ prompt }}");
    json_t *log = chat_server_stop(server);
    assert_int_equal(json_array_size(log), 4);
    expect_line(member(log, 0, "body"),
                "{'top_k': 3, 'x': {'y': false}, 'model': 'a', 'temperature': 0.5, 'max_tokens': "
                "9, 'messages': [{'role': 'user', 'content': '{{ critic }} %s'}]}");
    expect_contains(json_string_value(member(log, 0, "head")), "POST /v1/chat/completions ");
    expect_contains(json_string_value(member(log, 0, "head")), "Authorization: Bearer " KEY);
    json_decref(log);
    json_decref(records);
}

TEST(seeds_come_in_the_usual_shapes) {
    prepare(echo, "teacher: {model: t, user: 'Hint. {{ prompt }}'}\nstudent: {}\n",
            "{\"Instruction\": \"a\", \"input\": \"b\", \"output\": \"old\"}\n{\"text\": \"c\"}\n"
            "{\"system\": \"s\", \"conversations\": [{\"from\": \"human\", \"value\": \"d\"}, "
            "{\"from\": \"gpt\", \"value\": \"e\"}, {\"from\": \"human\", \"value\": \"f\"}, "
            "{\"from\": \"gpt\", \"value\": \"old\"}]}\n"
            "{\"messages\": [{\"role\": \"user\", \"content\": \"g\"}]}\n");
    scratch_file("seeds.more.csv", "kind;Prompt\ninstruction;\"h;i\"\n");
    scratch_file("seeds.more.txt", "j\n");
    seeds_path = scratch_path("seeds.*");
    expect_counts(synth("--concurrency 1"), 6, 0);
    json_t *records = read_lines(output_path);
    const char *const firsts[] = {"a\n\nb", "c", "s", "g", "h;i", "j"};
    for (int i = 0; i < COUNT_OF(firsts); i++)
        assert_string_equal(content_of(records, i, 0), firsts[i]);
    assert_string_equal(content_of(records, 2, 2), "e");
    assert_string_equal(content_of(records, 2, 3), "f");
    assert_string_equal(content_of(records, 2, 4), "t(Hint. f)");
    json_decref(records);
    stop_server();
}

static void misbehave(const ChatRequest *request) {
    static const char *const answers[][3] = {{"cut", "ok, but", "length"},
                                             {"blank", " \n", "stop"},
                                             {"null", NULL, "stop"},
                                             {"filtered", "ok", "content_filter"},
                                             {"unended", "ok", NULL},
                                             {"pondering", "<think>ok", "stop"},
                                             {"formless", "no", "stop"},
                                             {"leaking", "ok " KEY, "stop"},
                                             {"good", "<think>\nhm\n</think>\n\nok\n", "stop"}};
    for (int i = 0; i < COUNT_OF(answers); i++)
        if (strcmp(request->question, answers[i][0]) == 0)
            chat_answer(request, answers[i][1], answers[i][2]);
    if (strcmp(request->question, "torn") == 0)
        chat_send(request, 200, "", "{\"choices\": [{\"message\": {\"content\": \"ok");
    if (strcmp(request->question, "long") == 0)
        chat_send(request, 400, "",
                  "{\"error\": {\"message\": \"too long, \\u0073k-0123456789a\"}}");
    if (strcmp(request->question, "hanging") == 0)
        chat_hang(request);
}

TEST(bad_replies_never_become_records) {
    prepare(misbehave, "teacher: {model: t, must_match: ok, keep_reasoning: true}", "");
    seeds_path = scratch_file("bad.txt", "cut\nblank\nnull\nfiltered\nunended\npondering\n"
                                         "formless\nleaking\ngood\ntorn\nlong\nhanging\ndropped\n");
    Run run = synth("--max_retries 0 --request_timeout 0.5");
    expect_contains(text_string(&run.err), "bad.txt:11 gets no record. The teacher: HTTP 400: too "
                                           "long, **************.");
    expect_contains(text_string(&run.out),
                    "\"cut_off\": 1, \"unusable\": 7, \"refused\": 1, \"unanswered\": 3");
    expect_counts(run, 1, 12);
    json_t *records = read_lines(output_path);
    assert_int_equal(json_array_size(records), 1);
    expect_line(json_array_get(member(records, 0, "messages"), 1),
                "{'role': 'assistant', 'content': 'ok', 'reasoning_content': 'hm'}");
    json_decref(records);
    stop_server();
}

// Its clock is far behind ours.
static void throttle(const ChatRequest *request) {
    if (request->attempt > 1)
        echo(request);
    else if (strcmp(request->question, "seconds") == 0)
        chat_send(request, 429, "retry-after: 1\r\n", "");
    else if (strcmp(request->question, "date") == 0)
        chat_send(request, 503,
                  "Retry-After: Sun, 06 Nov 1994 08:49:38 GMT\r\n"
                  "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\n",
                  "");
    else if (strcmp(request->question, "error") == 0)
        chat_send(request, 500, "", "<html>");
    else if (strcmp(request->question, "cut") == 0)
        chat_answer(request, "half", "length");
    else
        chat_hang(request);
}

// A first back-off is under half a second, so only Retry-After explains a whole one.
TEST(failures_are_tried_again_no_sooner_than_the_server_asks) {
    const struct {
        const char *seed;
        double least_wait;
    } cases[] = {{"seconds", 1}, {"date", 1}, {"error", 0.25}, {"hang", 0.5}, {"cut", 0}};
    ChatServer *servers[COUNT_OF(cases)];
    Run runs[COUNT_OF(cases)];
    for (int i = 0; i < COUNT_OF(cases); i++) {
        if (i == 0)
            prepare(throttle, TEACHER, "");
        servers[i] = server = i == 0 ? server : chat_server_start(throttle);
        char *name = alloc_format("%s.txt", cases[i].seed);
        seeds_path = scratch_file(name, cases[i].seed);
        output_path = scratch_path("%s.jsonl", name);
        runs[i] = start("--request_timeout 0.5");
        free(name);
    }
    for (int i = 0; i < COUNT_OF(cases); i++) {
        expect_counts(finish(runs[i]), 1, 0);
        json_t *log = chat_server_stop(servers[i]);
        assert_int_equal(json_array_size(log), 2);
        assert_true(json_number_value(member(log, 1, "time")) -
                        json_number_value(member(log, 0, "time")) >=
                    cases[i].least_wait);
        json_decref(log);
    }
}

static void answer_some(const ChatRequest *request) {
    if (answers_left-- > 0) {
        echo(request);
    } else {
        hanging++;
        chat_hang(request);
    }
}

// With both slots hanging, every earlier answer has been written.
static Run start_until_stuck(int answers) {
    answers_left = answers;
    hanging = 0;
    Run run = start("--concurrency 2");
    for (int waited = 0; hanging < 2 && waited < 30000; waited++)
        process_sleep(0.001);
    assert_int_equal(hanging, 2);
    return run;
}

TEST(killed_and_stopped_it_ends_with_each_record_once) {
    prepare(answer_some, TEACHER, "");
    write_seeds(40);
    Run run = start_until_stuck(7);
    expect_run(synth(""), 2, "in use by another firn");
    kill(run.process, SIGKILL);
    expect_run(finish(run), 128 + SIGKILL, "");
    const int signals[] = {SIGTERM, SIGUSR1, SIGINT};
    const int torn_bytes[] = {1, 40, 150};
    for (int i = 0; i < COUNT_OF(signals); i++) {
        int64_t size = 0;
        assert_true(file_hash(output_path, &(uint64_t){0}, &size, &(Error){0}));
        assert_int_equal(truncate(output_path, size - torn_bytes[i]), 0);
        run = start_until_stuck(5);
        kill(run.process, signals[i]);
        run = finish(run);
        expect_contains(text_string(&run.out), "\"written\": 5,");
        expect_contains(text_string(&run.err), "is unfinished");
        expect_run(run, 75, "stopped by");
    }
    answers_left = 1000;
    expect_counts(synth(""), 40 - 7 - 3 * (5 - 1), 0);
    expect_counts(synth(""), 0, 0);
    assert_int_equal(answers_left, 1000 - 21);
    scratch_file("roles.yaml", "teacher: {model: t, max_tokens: 99}");
    expect_run(synth(""), 0, "another roles file");
    write_seeds(41);
    expect_run(synth(""), 2, "other seeds");
    expect_each_once(read_lines(output_path), 40);
    stop_server();
}

static void count_overlap(const ChatRequest *request) {
    int now = ++in_flight;
    for (int most = most_in_flight; now > most; most = most_in_flight)
        atomic_compare_exchange_strong(&most_in_flight, &most, now);
    process_sleep(0.03);
    in_flight--;
    echo(request);
}

TEST(shards_run_side_by_side_and_train_reads_them_all) {
    prepare(count_overlap, TEACHER, "");
    write_seeds(21);
    Run first = start("--concurrency 2 --shards 2 --shard 0");
    expect_counts(synth("--concurrency 2 --shards 2 --shard 1"), 10, 0);
    expect_counts(finish(first), 11, 0);
    assert_in_range(most_in_flight, 2, 4);
    json_t *records = json_array();
    for (int shard = 0; shard < 2; shard++) {
        char *path = alloc_format("%s/shard-0000%d-of-00002.jsonl", output_path, shard);
        json_t *part = read_lines(path);
        json_array_extend(records, part);
        json_decref(part);
        free(path);
    }
    expect_each_once(records, 21);
    json_t *steps = train_metrics("train --model_name_or_path " FIRN_SOURCE_ROOT
                                  "/examples/demo/tiny-llama --from_scratch --dataset_name %s "
                                  "--per_device_train_batch_size 1 --num_train_epochs 1 "
                                  "--logging_steps 1 --threads 1",
                                  output_path);
    assert_int_equal(json_array_size(steps), 21);
    json_decref(steps);
    expect_run(synth("--shards 3"), 2, "another number of shards");
    expect_run(synth(""), 2, "is a folder");
    assert_int_equal(stop_server(), 21);
}

static void fail_as_named(const ChatRequest *request) {
    char *headers =
        alloc_format("Location: %s/moved\r\n%s", chat_server_url(server),
                     string_ends_with(request->model, "9") ? "Retry-After: 86400\r\n" : "");
    chat_send(request, (int)strtol(request->model, NULL, 10), headers,
              "{\"error\": {\"message\": \"not with " KEY "\"}}");
    free(headers);
}

TEST(a_server_that_is_of_no_use_ends_the_run_early) {
    const struct {
        const char *roles, *phrase;
        size_t requests;
    } cases[] = {{"teacher: {model: 401}", "refuses the key", 1},
                 {"teacher: {model: 404}", "the model's name", 1},
                 {"teacher: {model: 307}", "redirect", 1},
                 {"teacher: {model: 429}", "asks to wait", 1},
                 {"teacher: {model: 500}", "keeps failing", 8},
                 {"teacher: {model: 400}", "seeds so far have failed", 33}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        prepare(fail_as_named, cases[i].roles, "");
        write_seeds(500);
        expect_run(synth("--concurrency 1 --max_retries 0"), 1, cases[i].phrase);
        assert_int_equal(stop_server(), cases[i].requests);
    }
    prepare(echo, TEACHER, "{\"prompt\": \"q\"}");
    char *flags = alloc_format("--base_url %s --max_retries 0", chat_server_url(server));
    stop_server();
    expect_run(firn_run("synth --dataset_name %s --roles %s --output %s %s", seeds_path, roles_path,
                        output_path, flags),
               1, "can't be reached");
    free(flags);
}

TEST(a_key_goes_only_to_its_own_server) {
    ChatServer *other = chat_server_start(echo);
    char *roles = alloc_format("teacher: {model: t, base_url: '%s'}", chat_server_url(other));
    prepare(echo, roles, "{\"prompt\": \"q\"}");
    expect_counts(synth(""), 1, 0);
    json_t *log = chat_server_stop(other);
    assert_null(strstr(json_string_value(member(log, 0, "head")), "Authorization"));
    assert_int_equal(stop_server(), 0);
    json_decref(log);
    free(roles);
}

TEST(bad_input_is_refused_before_any_request) {
    static const char *const bad_roles[][2] = {
        {"judge: {model: t}", "unknown role \"judge\""},
        {"critic: {model: t}", "no teacher"},
        {"teacher: {user: x}", "teacher: it has no model"},
        {"teacher: {model: t, temprature: 1}", "Did you mean temperature"},
        {"teacher: {model: t, user: 'Say {prompt}'}", "Write {{prompt}}"},
        {"teacher: {model: t, user: '{{ prompt | trim }}'}", "is no placeholder"},
        {"teacher: {model: t, user: '{{ promt }}'}", "seeds.jsonl:1: the teacher's prompt has"},
        {"teacher: {model: t, user: same}", "same for every seed"},
        {"teacher: {model: t, must_match: '('}", "must_match"},
        {"teacher: {model: t, extra: {stream: true}}", "firn sets stream"},
        {"teacher: {model: t, api_key_env: " KEY "}", "is not set"},
        {"teacher: {model: t, base_url: 'http://me:" KEY "@127.0.0.1'}", "no password"},
        {TEACHER "critic: {model: c}", "no later role reads"},
        {"teacher: {model: t, user: '{{ critic }}'}\ncritic: {column: x}", "holds no answer"}};
    prepare(echo, TEACHER, "{\"prompt\": \"q\"}\n");
    expect_run(synth("--shard 1"), 2, "from 0");
    expect_run(firn_run("synth --dataset_name %s --roles %s --output %s", seeds_path, roles_path,
                        output_path),
               2, "it has no server");
    for (int i = 0; i < COUNT_OF(bad_roles); i++) {
        scratch_file("roles.yaml", bad_roles[i][0]);
        expect_run(synth(""), 2, bad_roles[i][1]);
    }
    scratch_file("roles.yaml", TEACHER);
    assert_false(path_is_file(output_path));
    output_path = seeds_path;
    expect_run(synth(""), 2, "would be read as seeds");
    output_path = scratch_file("precious.jsonl", "{\"text\": \"mine\"}");
    expect_run(synth(""), 2, "precious.jsonl:1: this is no whole record");
    expect_same_file(output_path, scratch_file("copy.jsonl", "{\"text\": \"mine\"}"));
    scratch_file("seeds.jsonl", "{\"prompt\": \"q\"}\n{\"question\": \"r\"}\n");
    expect_run(synth(""), 2, "seeds.jsonl:2: the record has no prompt");
    assert_int_equal(stop_server(), 0);
    prepare(echo, TEACHER, "{\"prompt\": \"q\"}\n{\"question\": \"r\"}\n");
    expect_counts(synth("--dataset_columns prompt=question --skip_bad_records"), 1, 0);
    stop_server();
}

TEST(the_example_runs) {
    prepare(echo, "", "");
    roles_path = FIRN_SOURCE_ROOT "/examples/campaign/roles.yaml";
    seeds_path = FIRN_SOURCE_ROOT "/examples/campaign/seeds.jsonl";
    expect_counts(synth(""), 12, 0);
    assert_int_equal(stop_server(), 36);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_debate_uses_stored_answers_and_leaves_text_as_text),
        cmocka_unit_test(seeds_come_in_the_usual_shapes),
        cmocka_unit_test(bad_replies_never_become_records),
        cmocka_unit_test(failures_are_tried_again_no_sooner_than_the_server_asks),
        cmocka_unit_test(killed_and_stopped_it_ends_with_each_record_once),
        cmocka_unit_test(shards_run_side_by_side_and_train_reads_them_all),
        cmocka_unit_test(a_server_that_is_of_no_use_ends_the_run_early),
        cmocka_unit_test(a_key_goes_only_to_its_own_server),
        cmocka_unit_test(bad_input_is_refused_before_any_request),
        cmocka_unit_test(the_example_runs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
