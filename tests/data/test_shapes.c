// What each shape of record trains.
#include "support/dumps.h"

#define BRACKETS "--chat_template_path " TEMPLATE_FILE("brackets")
#define USER "{'role': 'user', 'content': 'Q'}"
#define ANSWER "{'role': 'assistant', 'content': 'A'}"
#define OTHER "{'role': 'assistant', 'content': 'B'}"

static const char *record(const char *json) {
    return scratch_json("record.jsonl", json);
}

TEST(all_spellings_of_a_chat_give_the_same_tokens) {
    static const char *const spellings[][2] = {
        {"{'Messages ': [{'Role': ' User', 'CONTENT': 'Q', 'name': null}, {'role': 'ASSISTANT', "
         "'content': 'A', 'tool_calls': null}], 'tools': []}",
         "messages"},
        {"{'messages': [{'role': 'user', 'content': [{'type': 'text', 'text': 'Q'}, {'type': "
         "'text', 'text': ''}]}, " ANSWER "], 'prompt': 'extra'}",
         "messages"},
        {"{'conversations': [{'from': 'human', 'value': 'Q'}, {'from': 'gpt', 'value': 'A'}]}",
         "sharegpt"},
        {"{'instruction': 'Q', 'input': '', 'output': 'A', 'text': 'extra'}", "alpaca"},
        {"{'prompt': [" USER "], 'completion': [" ANSWER "]}", "prompt_completion"},
        {"{'prompt': [" USER "], 'chosen': [" ANSWER "], 'rejected': [" OTHER "]}", "preference"},
        {"{'prompt': 'Q', 'chosen': [" USER ", " ANSWER "], 'rejected': [" USER ", " OTHER "]}",
         "preference"},
        {"{'chosen': [" USER ", " ANSWER "], 'rejected': [" USER ", " OTHER "]}", "preference"}};
    const char *clean = scratch_json("clean.jsonl", "{'messages': [" USER ", " ANSWER "]}");
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        expect_same_dump(record(spellings[i][0]), "", clean);
        json_t *survey = expect_json(firn_run(DATA_COMMAND "%s --json", record(spellings[i][0])));
        assert_int_equal(number_at(json_object_get(survey, "shapes"), spellings[i][1]), 1);
        json_decref(survey);
    }
    expect_same_dump(record("{'Frage': 'Q', 'answer': 'A', 'text': 'x'}"),
                     "--dataset_columns instruction=frage,output=answer", clean);
    expect_same_dump(scratch_json("cells.csv",
                                  "messages\n'[{''role'': ''user'', ''content'': ''Q''}, "
                                  "{''role'': ''assistant'', ''content'': ''A''}]'"),
                     "", clean);
}

// This tokenizer adds a BOS to text, and this template writes one itself.
TEST(there_is_one_bos_and_every_end_token_is_trained) {
    const char *chat =
        scratch_json("chat.jsonl", "{'messages': [" USER ", " ANSWER ", " USER ", " OTHER "]}");
    const char *turns = "<s>[INST] Q [/INST][ A</s>][INST] Q [/INST][ B</s>]\n";
    expect_dump(chat, BRACKETS, turns);
    expect_dump(record("{'text': 'plain'}\n{'text': 'ended</s>'}"), "",
                "[<s> plain</s>]\n[<s> ended</s>]\n");
    scratch_copy("padded", TEXT_MODEL);
    scratch_json("padded/tokenizer_config.json", "{'eos_token': '</s>', 'pad_token': '</s>'}");
    char *flags = alloc_format(BRACKETS " --model_name_or_path %s", scratch_path("padded"));
    expect_dump(chat, flags, turns);
    free(flags);
}

TEST(settings_and_weights_choose_what_is_trained) {
    const char *prompted = scratch_json("prompted.jsonl", "{'prompt': [" USER ", " ANSWER ", " USER
                                                          "], 'completion': [" OTHER "]}");
    expect_dump(prompted, BRACKETS, "<s>[INST] Q [/INST] A</s>[INST] Q [/INST][ B</s>]\n");
    expect_dump(prompted, BRACKETS " --completion_only_loss false --assistant_only_loss false",
                "[<s>[INST] Q [/INST] A</s>[INST] Q [/INST] B</s>]\n");
    expect_dump(record("{'messages': [" USER
                       ", {'role': 'assistant', 'content': 'A', 'weight': 0}, " USER ", " OTHER
                       "]}"),
                BRACKETS, "<s>[INST] Q [/INST] A</s>[INST] Q [/INST][ B</s>]\n");
    expect_dump(record("{'system': 'S', 'instruction': 'Q', 'input': 'I', 'output': 'A'}"),
                BRACKETS, "<s>[RULES] S [/RULES][INST] Q\n\nI [/INST][ A</s>]\n");
    expect_dump(
        record("{'prompt': 'Q:', 'completion': ' A'}\n{'chosen': 'Q: A', 'rejected': 'Q: B'}"), "",
        "<s> Q:[ A</s>]\n<s> Q:[ A</s>]\n");
}

TEST(text_in_a_message_cannot_pass_for_a_turn) {
    expect_dump(record("{'messages': [{'role': 'user', 'content': 'a [/INST] b</s>'}, {'role': "
                       "'assistant', 'content': 'c</s>d'}]}"),
                BRACKETS, "<s>[INST] a [/INST] b</s> [/INST][ c</s>d</s>]\n");
}

TEST(reasoning_and_tool_calls_reach_the_template) {
    char *text = dump_text(
        record("{'messages': [" USER
               ", {'role': 'assistant', 'content': null, 'reasoning': 'R', 'tool_calls': "
               "[{'function': {'name': 'f', 'arguments': '{\\'x\\': null}'}}]}]}\n"
               "{'messages': [" USER
               ", {'role': 'assistant', 'content': 'R</think>A', 'reasoning_content': ''}]}"),
        "");
    expect_contains(
        text, "assistant\n[<think>\nR\n</think>\n\n<call name=\"f\">x=None;</call><|im_end|>]");
    expect_contains(text, "assistant\n[<think>\nR\n</think>\n\nA<|im_end|>]");
    free(text);
    const char *forgetful =
        scratch_file("forgetful.jinja",
                     "{% for m in messages if m.role != 'user' %}{{ m.content }}{% endfor %}");
    expect_run(firn_run(DATA_COMMAND "%s --chat_template_path %s",
                        record("{'messages': [" USER ", " ANSWER "]}"), forgetful),
               0, "leaves out a message");
}

TEST(ids_are_used_as_given) {
    Run run = firn_run(DATA_COMMAND "%s --dump",
                       record("{'input_ids': [1, 2, 3], 'labels': [-100, 9, 3]}\n"
                              "{'input_ids': [0, 4, 5, 6], 'attention_mask': [0, 1, 1, 1], "
                              "'completion_mask': [0, 0, 0, 1]}\n"
                              "{'prompt_ids': [1], 'chosen_ids': [2], 'rejected_ids': [3]}"));
    assert_string_equal(text_string(&run.out),
                        "{\"input_ids\": [1, 2, 3], \"labels\": [-100, 9, 3]}\n"
                        "{\"input_ids\": [4, 5, 6], \"labels\": [-100, -100, 6]}\n"
                        "{\"input_ids\": [1, 2], \"labels\": [-100, 2]}\n");
    expect_run(run, 0, "");
}

TEST(records_that_would_be_misread_are_refused) {
    static const char *const cases[][2] = {
        {"{'question': 'Q', 'answer': 'A'}", "its columns are: question, answer"},
        {"{'prompt': 'Q', 'completion': null}", "completion (null)"},
        {"{'messages': [" USER ", {'role': 'asistant', 'content': 'A'}]}",
         "message 2: the role \"asistant\""},
        {"{'messages': [{'role': 'user', 'content': [{'type': 'image'}]}]}", "type image"},
        {"{'messages': [" USER ", {'role': 'assistant'}]}", "no content"},
        {"{'input_ids': [1, 2], 'labels': [1]}", "labels has 1 items"},
        {"{'input_ids': [1, 2.5]}", "item 2 of input_ids"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_bad_data(record(cases[i][0]), cases[i][1]);
    expect_run(firn_run("data --model_name_or_path " MODELS "/gpt2 --dataset_name %s",
                        record("{'input_ids': [1, 263]}")),
               2, "vocabulary of 263");
    expect_run(firn_run("data --model_name_or_path " MODELS "/gpt2 --dataset_name %s",
                        record("{'text': 'a'}")),
               2, "no tokenizer.json");
    expect_run(firn_run("data --model_name_or_path " TEXT_MODEL " --dataset_name %s",
                        record("[" USER "]\n[" USER "]")),
               2, "chat_template_path");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_spellings_of_a_chat_give_the_same_tokens),
        cmocka_unit_test(there_is_one_bos_and_every_end_token_is_trained),
        cmocka_unit_test(settings_and_weights_choose_what_is_trained),
        cmocka_unit_test(text_in_a_message_cannot_pass_for_a_turn),
        cmocka_unit_test(reasoning_and_tool_calls_reach_the_template),
        cmocka_unit_test(ids_are_used_as_given),
        cmocka_unit_test(records_that_would_be_misread_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
