#include "data/labelling.h"

#include "base/span.h"
#include "data/example.h"
#include "data/messages.h"
#include "data/sample.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static void add_token(Labeller *labeller, int32_t id, bool trained) {
    if (labeller->length == labeller->capacity) {
        labeller->ids =
            alloc_grow(labeller->ids, &labeller->capacity, labeller->length + 1, sizeof id);
        labeller->labels = alloc_resize(labeller->labels, labeller->capacity, sizeof id);
    }
    labeller->ids[labeller->length] = id;
    labeller->labels[labeller->length++] = trained ? id : IGNORED_LABEL;
}

static bool fail_hopeless(Labeller *labeller, const Error *cause, Error *error) {
    labeller->is_hopeless = true;
    *error = *cause;
    return false;
}

static bool encode(Labeller *labeller, const Text *text, bool add_special, Error *error) {
    if (!labeller->encoder)
        labeller->encoder = encoder_create(labeller->recipe->codec->tokenizer);
    return encoder_encode(labeller->encoder, text_string(text), text->length, add_special,
                          &labeller->tokens, error);
}

// Adds the tokens. One is trained if any of its bytes lies in a span, so that no merge across a
// boundary hides a part of an answer.
static void add_encoded(Labeller *labeller, int64_t length, const TurnSpan *spans, int64_t count) {
    const Tokens *tokens = &labeller->tokens;
    for (int64_t i = 0, span = 0; i < tokens->count; i++) {
        int64_t start = tokens->starts[i];
        int64_t end = size_max(i + 1 < tokens->count ? tokens->starts[i + 1] : length, start + 1);
        while (span < count && spans[span].end <= start)
            span++;
        add_token(labeller, tokens->ids[i], span < count && spans[span].start < end);
    }
}

static bool trains_prompts(const Recipe *recipe) {
    return recipe->settings->completion_only_loss == SWITCH_OFF && !recipe->takes_pairs;
}

static int64_t untrained_prompt(const Labeller *labeller, const Example *example) {
    return trains_prompts(labeller->recipe) ? 0 : example->prompt_length;
}

static bool label_text(Labeller *labeller, const Text *text, int64_t prompt, Error *error) {
    const Tokenizer *tokenizer = labeller->recipe->codec->tokenizer;
    if (is_blank(text_string(text) + prompt, text->length - prompt))
        return true;
    if (!encode(labeller, text, true, error))
        return false;
    add_encoded(labeller, text->length, &(TurnSpan){prompt, INT64_MAX}, 1);
    int32_t end = tokenizer_find(tokenizer, tokenizer_role_token(tokenizer, "eos_token"));
    if (end >= 0 && (labeller->length == 0 || labeller->ids[labeller->length - 1] != end))
        add_token(labeller, end, true);
    return true;
}

static bool is_written(const RenderedChat *chat, const json_t *message, int64_t marked) {
    const json_t *content = json_object_get(message, "content");
    const json_t *call = json_array_get(json_object_get(message, "tool_calls"), 0);
    const char *name = json_string_at(
        json_object_get(call, "function") ? json_object_get(call, "function") : call, "name");
    if (name)
        return marked > (int64_t)json_string_length(content) ||
               strstr(text_string(&chat->output.text), name);
    return marked > 0 ||
           (json_is_string(content) &&
            is_blank(json_string_value(content), (int64_t)json_string_length(content)));
}

static bool all_written(const RenderedChat *chat, const json_t *messages) {
    int64_t *marked = alloc_zeroed((int64_t)json_array_size(messages), sizeof *marked);
    for (int64_t i = 0; i < chat->output.mark_count; i++)
        marked[chat->output.marks[i].message] +=
            chat->output.marks[i].end - chat->output.marks[i].start;
    bool written = true;
    for (size_t i = 0; i < json_array_size(messages); i++)
        written &= is_written(chat, json_array_get(messages, i), marked[i]);
    free(marked);
    return written;
}

// Leaves the turns that are trained: not those of a prompt, nor those with `weight: 0`.
static void choose_turns(Labeller *labeller, const Example *example) {
    RenderedChat *chat = &labeller->chat;
    int64_t kept = 0;
    for (int64_t i = 0; i < chat->turn_count; i++) {
        const json_t *weight =
            json_object_get(json_array_get(example->messages, chat->turns[i].message), "weight");
        if (chat->turns[i].message >= untrained_prompt(labeller, example) &&
            !(json_is_number(weight) && json_number_value(weight) == 0))
            chat->turns[kept++] = chat->turns[i];
    }
    chat->turn_count = kept;
}

static bool label_chat(Labeller *labeller, const Example *example, Error *error) {
    const Codec *codec = labeller->recipe->codec;
    RenderedChat *chat = &labeller->chat;
    if (!codec->template)
        return fail_hopeless(labeller, &codec->no_template, error);
    Chat request = {example->messages, json_array_size(example->tools) > 0 ? example->tools : NULL,
                    example->variables};
    if (!chat_render(codec->template, &request, chat, error) &&
        !(messages_parse_arguments(example->messages) &&
          chat_render(codec->template, &request, chat, error))) {
        labeller->is_hopeless = chat->output.ran_away;
        return false;
    }
    if (!encode(labeller, &chat->output.text, false, error))
        return false;
    labeller->tally.unwritten_chats += !all_written(chat, example->messages);
    choose_turns(labeller, example);
    TurnSpan rest = {0, INT64_MAX};
    if (untrained_prompt(labeller, example) > 0)
        rest.start = chat->turn_count > 0 ? chat->turns[0].start : INT64_MAX;
    bool by_turns = labeller->recipe->settings->assistant_only_loss;
    add_encoded(labeller, chat->output.text.length, by_turns ? chat->turns : &rest,
                by_turns ? chat->turn_count : 1);
    return true;
}

// The caller frees the list. It is NULL, with the error set, unless all are whole numbers.
static int32_t *read_numbers(const Example *example, Field field, int64_t *count, Error *error) {
    json_t *list = value_as_json(example->fields[field], JSON_ARRAY, field_name(field), error);
    *count = (int64_t)json_array_size(list);
    int32_t *numbers = list ? alloc_zeroed(*count, sizeof *numbers) : NULL;
    for (int64_t i = 0; numbers && i < *count; i++) {
        const json_t *item = json_array_get(list, i);
        double number = json_is_number(item) ? json_number_value(item) : NAN;
        if (number == floor(number) && fabs(number) <= INT32_MAX) {
            numbers[i] = (int32_t)number;
            continue;
        }
        error_set(error, ERROR_INPUT,
                  "item %" PRId64 " of %s is no token id. Give a flat list of whole numbers.",
                  i + 1, field_name(field));
        free(numbers);
        numbers = NULL;
    }
    json_decref(list);
    return numbers;
}

static bool add_ids(Labeller *labeller, const Example *example, Field field, bool trained,
                    Error *error) {
    int64_t count = 0;
    int32_t *ids = read_numbers(example, field, &count, error);
    for (int64_t i = 0; ids && i < count; i++)
        add_token(labeller, ids[i], trained);
    free(ids);
    return ids != NULL;
}

// Labels replace, a mask clears labels, and the attention mask removes padding.
static bool apply_list(Labeller *labeller, const Example *example, Field field, Error *error) {
    if (!example->fields[field])
        return true;
    int64_t count = 0;
    int32_t *values = read_numbers(example, field, &count, error);
    bool ok =
        values &&
        (count == labeller->length ||
         fail_input(error, "%s has %" PRId64 " items and input_ids %" PRId64 ". Make them equal.",
                    field_name(field), count, labeller->length));
    labeller->length = 0;
    for (int64_t i = 0; ok && i < count; i++) {
        if (field == FIELD_ATTENTION_MASK && values[i] == 0)
            continue;
        labeller->ids[labeller->length] = labeller->ids[i];
        labeller->labels[labeller->length++] = field == FIELD_LABELS ? values[i]
                                               : values[i]           ? labeller->labels[i]
                                                                     : IGNORED_LABEL;
    }
    free(values);
    return ok;
}

static bool label_example(Labeller *labeller, const Example *example, Error *error) {
    const Codec *codec = labeller->recipe->codec;
    bool whole = trains_prompts(labeller->recipe);
    if (example->shape == SHAPE_PAIR_IDS)
        return add_ids(labeller, example, FIELD_PROMPT_IDS, whole, error) &&
               add_ids(labeller, example, FIELD_CHOSEN_IDS, true, error);
    if (example->shape == SHAPE_IDS)
        return add_ids(labeller, example, FIELD_INPUT_IDS, true, error) &&
               (whole || apply_list(labeller, example, FIELD_COMPLETION_MASK, error)) &&
               apply_list(labeller, example, FIELD_ASSISTANT_MASKS, error) &&
               apply_list(labeller, example, FIELD_LABELS, error) &&
               apply_list(labeller, example, FIELD_ATTENTION_MASK, error);
    if (!codec->tokenizer)
        return fail_hopeless(labeller, &codec->no_tokenizer, error);
    return example->messages
               ? label_chat(labeller, example, error)
               : label_text(labeller, &example->text, untrained_prompt(labeller, example), error);
}

// The template writes an end token of its own.
static void drop_end_token(const Labeller *labeller, Example *example) {
    const Tokenizer *tokenizer = labeller->recipe->codec->tokenizer;
    const char *end = tokenizer ? tokenizer_role_token(tokenizer, "eos_token") : NULL;
    json_t *last = json_array_get(example->messages, json_array_size(example->messages) - 1);
    const char *content = json_string_at(last, "content");
    if (!end || !content || !string_ends_with(content, end))
        return;
    json_t *shorter = json_copy(last);
    json_object_set_new(shorter, "content",
                        json_from_bytes(content, (int64_t)(strlen(content) - strlen(end))));
    json_array_set_new(example->messages, json_array_size(example->messages) - 1, shorter);
}

// A prompt's last token may merge with one answer and not with the other. Scoring both sides from
// the first token that either needs leaves them the same prompt.
static void align_sides(Labeller *labeller) {
    int32_t *ids = labeller->ids;
    int32_t *labels = labeller->labels;
    int64_t second = labeller->second_side;
    int64_t prompt = 0;
    while (prompt < second && second + prompt < labeller->length &&
           ids[prompt] == ids[second + prompt] && labels[prompt] == IGNORED_LABEL &&
           labels[second + prompt] == IGNORED_LABEL)
        prompt++;
    for (int side = 0; side < 2; side++) {
        Span tokens =
            side ? span_between(second + prompt, labeller->length) : span_between(prompt, second);
        int64_t first = tokens.first;
        while (first < span_end(tokens) && labels[first] == IGNORED_LABEL)
            first++;
        for (int64_t i = tokens.first; first < span_end(tokens) && i < first; i++)
            labels[i] = ids[i];
    }
}

static bool label_pair(Labeller *labeller, Example *chosen, bool from_cells, Error *error) {
    Example rejected;
    bool ok = example_read_rejected(&rejected, chosen, from_cells, error);
    drop_end_token(labeller, chosen);
    drop_end_token(labeller, &rejected);
    ok = ok && label_example(labeller, chosen, error);
    labeller->second_side = labeller->length;
    ok = ok && label_example(labeller, &rejected, error);
    if (ok)
        align_sides(labeller);
    example_free(&rejected);
    return ok;
}

static bool label_record(Labeller *labeller, const RawRecord *record, const char *bytes,
                         Example *example, Error *error) {
    if (record->kind == RECORD_BROKEN)
        return fail_input(error, "%.*s", (int)record->length, bytes);
    if (labeller->recipe->takes_pairs &&
        (record->kind == RECORD_IDS || record->kind == RECORD_TEXT))
        return fail_input(
            error,
            "objective dpo needs preference pairs, which this kind of file can't hold. Use JSONL.");
    if (record->kind == RECORD_IDS) {
        for (int64_t at = 0; at < record->length; at += sizeof(int32_t))
            add_token(labeller, *(int32_t *)memcpy(&(int32_t){0}, bytes + at, sizeof(int32_t)),
                      true);
        example->shape = SHAPE_IDS;
        return true;
    }
    if (record->kind == RECORD_TEXT) {
        example->shape = SHAPE_TEXT;
        text_append(&example->text, bytes, record->length);
        return label_example(labeller, example, error);
    }
    json_t *value = record->cells
                        ? json_incref(record->cells)
                        : record_parse_json(bytes, record->length, &labeller->fault_line, error);
    bool ok =
        value &&
        example_read(example, value, record->cells != NULL, labeller->recipe->columns,
                     &labeller->tally.ignored_columns, error) &&
        (labeller->recipe->takes_pairs ? label_pair(labeller, example, record->cells != NULL, error)
                                       : label_example(labeller, example, error));
    json_decref(value);
    return ok;
}

static bool check_ids(const Labeller *labeller, Error *error) {
    int64_t vocabulary =
        labeller->recipe->vocabulary > 0 ? labeller->recipe->vocabulary : INT32_MAX;
    for (int64_t i = 0; i < labeller->length; i++) {
        int32_t id = labeller->ids[i];
        if (id >= 0 && id < vocabulary && labeller->labels[i] != IGNORED_LABEL)
            id = labeller->labels[i];
        if (id < 0 || id >= vocabulary)
            return fail_input(
                error,
                "the token id or label %d is outside the model's vocabulary of %" PRId64
                ". Use the model's own tokenizer, or raise vocab_size for a model from scratch.",
                id, vocabulary);
    }
    return true;
}

bool labeller_run(Labeller *labeller, const RawRecord *record, const char *bytes, Text *out,
                  Error *error) {
    Example example = {0};
    labeller->length = labeller->fault_line = 0;
    labeller->is_hopeless = false;
    bool ok = label_record(labeller, record, bytes + record->start, &example, error) &&
              check_ids(labeller, error);
    if (ok) {
        int64_t second = labeller->recipe->takes_pairs ? labeller->second_side : 0;
        if (labeller->recipe->takes_pairs)
            sample_store(out, labeller->ids, labeller->labels, second);
        sample_store(out, second ? labeller->ids + second : labeller->ids,
                     second ? labeller->labels + second : labeller->labels,
                     labeller->length - second);
        labeller->tally.shapes[example.shape]++;
    }
    example_free(&example);
    return ok;
}

void labeller_free(Labeller *labeller) {
    string_list_free(&labeller->tally.ignored_columns);
    encoder_free(labeller->encoder);
    tokens_free(&labeller->tokens);
    rendered_chat_free(&labeller->chat);
    free(labeller->ids);
    free(labeller->labels);
}
