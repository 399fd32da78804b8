#include "data/example.h"

#include "base/alloc.h"
#include "base/unicode.h"
#include "data/messages.h"

#include <string.h>

enum { MOST_IGNORED = 16 };

static bool fail_shape(json_t *record, Error *error) {
    Text keys = {0};
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(record, key, value) {
        if (keys.length < 300)
            text_printf(&keys, "%s%.60s%s", keys.length ? ", " : "", key,
                        json_is_null(value) ? " (null)" : "");
    }
    error_set(error, ERROR_INPUT, "the record has no known shape; its columns are: %s.",
              keys.length ? keys.bytes : "none");
    columns_explain(error);
    text_free(&keys);
    return false;
}

// The lists among the fields come before FIELD_SYSTEM.
static bool is_absent(const json_t *value, Field field, bool from_cells) {
    bool empty = json_is_string(value) && json_string_length(value) == 0;
    return json_is_null(value) || (empty && (field <= FIELD_SYSTEM || field == FIELD_HISTORY)) ||
           (empty && from_cells && field == FIELD_INPUT);
}

static bool find_fields(Example *example, json_t *record, bool from_cells, const Columns *columns,
                        StringList *ignored, Error *error) {
    unsigned present = 0;
    unsigned repeated = 0;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(record, key, value) {
        Field field = columns_find(columns, key);
        if (field == FIELDS || is_absent(value, field, from_cells))
            continue;
        repeated |= (unsigned)(example->fields[field] && !json_equal(example->fields[field], value))
                    << field;
        example->fields[field] = value;
        present |= 1U << field;
    }
    example->shape = columns_shape(columns, present);
    if (example->shape == SHAPES)
        return fail_shape(record, error);
    unsigned used = shape_fields(example->shape);
    json_object_foreach(record, key, value) {
        if (!json_is_null(value) && *key && !(used >> columns_find(columns, key) & 1) &&
            ignored->count < MOST_IGNORED && !string_list_has(ignored, key))
            string_list_add(ignored, key);
    }
    return !(repeated & used) || fail_input(error, "two columns mean %s. Remove one.",
                                            field_name(__builtin_ctz(repeated & used)));
}

static bool append_text(Text *text, json_t *value, const char *column, Error *error) {
    json_t *string = value_as_text(value, column, error);
    text_append(text, json_string_value(string), (int64_t)json_string_length(string));
    json_decref(string);
    return string != NULL;
}

static bool add_turn(Example *example, const char *role, json_t *value, const char *column,
                     Error *error) {
    json_t *content = value_as_text(value, column, error);
    if (content)
        messages_add(example->messages, role, content);
    json_decref(content);
    return content != NULL;
}

static bool read_alpaca(Example *example, Error *error) {
    json_t **fields = example->fields;
    json_t *history = fields[FIELD_HISTORY]
                          ? value_as_json(fields[FIELD_HISTORY], JSON_ARRAY, "history", error)
                          : json_array();
    bool ok = history != NULL;
    for (size_t i = 0; ok && i < 2 * json_array_size(history); i++)
        ok = add_turn(example, i % 2 ? "assistant" : "user",
                      json_array_get(json_array_get(history, i / 2), i % 2),
                      "each half of a pair in history", error);
    json_decref(history);
    Text question = {0};
    Text input = {0};
    ok = ok && append_text(&question, fields[FIELD_INSTRUCTION], "instruction", error) &&
         (!fields[FIELD_INPUT] || append_text(&input, fields[FIELD_INPUT], "input", error));
    if (strspn(text_string(&input), " \t\n") < (size_t)input.length) {
        text_append_string(&question, "\n\n");
        text_append(&question, input.bytes, input.length);
    }
    json_t *content = json_stringn_nocheck(text_string(&question), question.length);
    messages_add(example->messages, "user", content);
    json_decref(content);
    text_free(&question);
    text_free(&input);
    return ok && add_turn(example, "assistant", fields[FIELD_OUTPUT], "output", error);
}

static bool holds_messages(const json_t *value, bool from_cells) {
    const char *cell = from_cells ? json_string_value(value) : NULL;
    return json_is_array(value) || (cell && (string_starts_with(cell, "[{\"role\"") ||
                                             string_starts_with(cell, "[{\"content\"")));
}

static bool read_side(Example *example, Field field, const char *role, bool from_cells,
                      Error *error) {
    json_t *value = example->fields[field];
    return holds_messages(value, from_cells)
               ? messages_read(value, field_name(field), example->messages, error)
               : add_turn(example, role, value, field_name(field), error);
}

// Without a prompt of their own, a pair's sides share one.
static bool find_shared_messages(Example *example, Error *error) {
    json_t *rejected = json_array();
    bool ok = messages_read(example->fields[FIELD_REJECTED], "rejected", rejected, error);
    size_t shared = 0;
    while (shared + 1 < json_array_size(example->messages) &&
           json_equal(json_array_get(example->messages, shared), json_array_get(rejected, shared)))
        shared++;
    example->prompt_length = (int64_t)shared;
    json_decref(rejected);
    return ok;
}

static bool read_prompted_chat(Example *example, Field answer, bool from_cells, Error *error) {
    json_t *messages = example->messages;
    if (example->fields[FIELD_PROMPT] &&
        !read_side(example, FIELD_PROMPT, "user", from_cells, error))
        return false;
    size_t prompt = json_array_size(messages);
    example->prompt_length = (int64_t)prompt;
    if (!read_side(example, answer, "assistant", from_cells, error))
        return false;
    const char *role = json_string_at(json_array_get(messages, prompt), "role");
    if (answer != FIELD_CHOSEN || !role || strcmp(role, "assistant") == 0)
        return true;
    for (size_t i = 0; i < prompt; i++) // the side is a whole chat, which repeats the prompt
        json_array_remove(messages, 0);
    return find_shared_messages(example, error);
}

static bool read_prompted_text(Example *example, Field answer, Error *error) {
    json_t **fields = example->fields;
    Text *text = &example->text;
    if (fields[FIELD_PROMPT] && !append_text(text, fields[FIELD_PROMPT], "prompt", error))
        return false;
    example->prompt_length = text->length;
    if (!append_text(text, fields[answer], field_name(answer), error))
        return false;
    const char *rejected = fields[FIELD_PROMPT] ? NULL : json_string_value(fields[FIELD_REJECTED]);
    int64_t shared = 0;
    while (rejected && rejected[shared] && rejected[shared] == text->bytes[shared])
        shared++;
    while (shared > 0 && utf8_continues(text->bytes[shared]))
        shared--;
    example->prompt_length += shared - (shared > 0 && text->bytes[shared - 1] == ' '); // as in TRL
    return true;
}

static bool read_chat_extras(Example *example, Error *error) {
    json_t **fields = example->fields;
    const char *first_role = json_string_at(json_array_get(example->messages, 0), "role");
    if (!first_role)
        return fail_input(error, "the chat has no messages. Remove the record.");
    if (fields[FIELD_SYSTEM] && strcmp(first_role, "system") != 0) {
        json_t *content = value_as_text(fields[FIELD_SYSTEM], "system", error);
        if (!content)
            return false;
        json_array_insert_new(example->messages, 0,
                              json_pack("{s:s, s:o}", "role", "system", "content", content));
        example->prompt_length += example->prompt_length > 0;
    }
    return (!fields[FIELD_TOOLS] ||
            (example->tools = value_as_json(fields[FIELD_TOOLS], JSON_ARRAY, "tools", error))) &&
           (!fields[FIELD_TEMPLATE_VARIABLES] ||
            (example->variables = value_as_json(fields[FIELD_TEMPLATE_VARIABLES], JSON_OBJECT,
                                                "chat_template_kwargs", error)));
}

static bool read_shape(Example *example, bool from_cells, Error *error) {
    json_t **fields = example->fields;
    RecordShape shape = example->shape;
    Field answer = shape == SHAPE_PAIR ? FIELD_CHOSEN : FIELD_COMPLETION;
    bool prompted = shape == SHAPE_PAIR || shape == SHAPE_COMPLETION;
    if (shape == SHAPE_IDS || shape == SHAPE_PAIR_IDS)
        return true;
    if (shape == SHAPE_TEXT)
        return append_text(&example->text, fields[FIELD_TEXT], "text", error);
    if (prompted && !holds_messages(fields[FIELD_PROMPT], from_cells) &&
        !holds_messages(fields[answer], from_cells))
        return read_prompted_text(example, answer, error);
    example->messages = json_array();
    Field list = shape == SHAPE_MESSAGES ? FIELD_MESSAGES : FIELD_CONVERSATIONS;
    bool ok = prompted ? read_prompted_chat(example, answer, from_cells, error)
              : shape == SHAPE_ALPACA
                  ? read_alpaca(example, error)
                  : messages_read(fields[list], field_name(list), example->messages, error);
    return ok && read_chat_extras(example, error);
}

bool example_read(Example *example, json_t *record, bool from_cells, const Columns *columns,
                  StringList *ignored, Error *error) {
    *example = (Example){0};
    if (json_is_object(json_array_get(record, 0))) { // a bare list of messages
        example->shape = SHAPE_MESSAGES;
        example->fields[FIELD_MESSAGES] = record;
    } else if (!json_is_object(record)) {
        return fail_input(error, "a record must be a JSON object, such as {\"text\": ...}.");
    } else if (!find_fields(example, record, from_cells, columns, ignored, error)) {
        return false;
    }
    return read_shape(example, from_cells, error);
}

void example_free(Example *example) {
    json_decref(example->messages);
    json_decref(example->tools);
    json_decref(example->variables);
    text_free(&example->text);
}

bool example_read_rejected(Example *rejected, const Example *chosen, bool from_cells,
                           Error *error) {
    *rejected = (Example){chosen->shape};
    memcpy(rejected->fields, chosen->fields, sizeof rejected->fields);
    rejected->fields[FIELD_CHOSEN] = chosen->fields[FIELD_REJECTED];
    rejected->fields[FIELD_REJECTED] = chosen->fields[FIELD_CHOSEN];
    rejected->fields[FIELD_CHOSEN_IDS] = chosen->fields[FIELD_REJECTED_IDS];
    if (!rejected->fields[chosen->shape == SHAPE_PAIR ? FIELD_CHOSEN : FIELD_CHOSEN_IDS] ||
        (chosen->shape != SHAPE_PAIR && chosen->shape != SHAPE_PAIR_IDS))
        return fail_input(error, "objective dpo needs preference pairs: chosen and rejected, or "
                                 "prompt_ids, chosen_ids and rejected_ids.");
    return read_shape(rejected, from_cells, error);
}
