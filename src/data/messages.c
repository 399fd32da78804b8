#include "data/messages.h"

#include "base/alloc.h"
#include "base/settings_table.h"
#include "data/columns.h"

#include <string.h>

json_t *value_as_text(json_t *value, const char *column, Error *error) {
    if (json_is_integer(value))
        return json_sprintf("%lld", json_integer_value(value));
    if (json_is_string(value))
        return json_incref(value);
    error_set(error, ERROR_INPUT, "%s must be text. Write it as a string.", column);
    return NULL;
}

json_t *value_as_json(json_t *value, json_type type, const char *column, Error *error) {
    json_t *parsed = json_is_string(value) ? json_parse(json_string_value(value),
                                                        (int64_t)json_string_length(value), 0, NULL)
                                           : json_incref(value);
    if (parsed && json_typeof(parsed) == type)
        return parsed;
    json_decref(parsed);
    error_set(error, ERROR_INPUT, "%s must be %s. Write it as JSON, with double quotes.", column,
              type == JSON_ARRAY ? "a list" : "an object");
    return NULL;
}

void messages_add(json_t *messages, const char *role, json_t *content) {
    json_array_append_new(messages, json_pack("{s:s, s:O}", "role", role, "content", content));
}

static const char *standard_key(const char *key) {
    static const char *const aliases[][2] = {{"from", "role"}, {"value", "content"}};
    for (int i = 0; i < COUNT_OF(aliases); i++)
        if (strcmp(key, aliases[i][0]) == 0)
            return aliases[i][1];
    return key;
}

// A copy with normal keys and no nulls.
static json_t *tidy(json_t *object, bool is_message, Error *error) {
    if (!json_is_object(object)) {
        error_set(error, ERROR_INPUT,
                  "an object is expected here. Write {\"role\": ..., \"content\": ...}.");
        return NULL;
    }
    json_t *copy = json_object();
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        char normal[LONGEST_KEY];
        key_normalise(key, normal);
        const char *name = is_message && !json_object_get(object, standard_key(normal))
                               ? standard_key(normal)
                               : normal;
        const json_t *earlier = json_object_get(copy, name);
        if (json_is_null(value))
            continue;
        if (earlier && !json_equal(earlier, value)) {
            error_set(error, ERROR_INPUT, "two keys mean %s. Remove one.", name);
            json_decref(copy);
            return NULL;
        }
        json_object_set(copy, name, value);
    }
    return copy;
}

static bool read_role(json_t *message, Error *error) {
    static const char *const roles[][2] = {
        {"user", "user human"},
        {"assistant", "assistant gpt chatgpt bot model ai"},
        {"system", "system developer"},
        {"tool", "tool function observation ipython function_response"},
        {"function_call", "function_call"}};
    const char *given = json_string_at(message, "role");
    char normal[LONGEST_KEY];
    key_normalise(given ? given : "", normal);
    for (int i = 0; *normal && i < COUNT_OF(roles); i++)
        if (setting_word_in(normal, roles[i][1]))
            return json_object_set_new(message, "role", json_string(roles[i][0])) == 0;
    return fail_input(error, "the role \"%.60s\" is unknown. Use system, user, assistant or tool.",
                      given ? given : "");
}

static json_t *join_parts(json_t *parts, Error *error) {
    Text joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(parts); i++) {
        json_t *given = json_array_get(parts, i);
        json_t *part = json_is_object(given) ? tidy(given, false, error) : NULL;
        const json_t *text = part ? json_object_get(part, "text") : given;
        const char *type = json_string_at(part, "type");
        ok = json_is_null(given) ||
             (json_is_string(text) &&
              (!type || setting_word_in(type, "text input_text output_text"))) ||
             fail_input(error,
                        "content has a part of type %.40s. firn trains on text: remove the others.",
                        type ? type : "unknown");
        text_append(&joined, json_string_value(text), (int64_t)json_string_length(text));
        json_decref(part);
    }
    json_t *content = ok ? json_stringn_nocheck(text_string(&joined), joined.length) : NULL;
    text_free(&joined);
    return content;
}

static bool has_role(const json_t *message, const char *role) {
    return strcmp(json_string_at(message, "role"), role) == 0;
}

static bool read_content(json_t *message, Error *error) {
    json_t *content = json_object_get(message, "content");
    const json_t *first = json_array_get(content, 0);
    if (has_role(message, "tool") &&
        (json_is_object(content) || (first && !json_object_get(first, "text"))))
        return true; // a tool's result as data, which the template writes as JSON
    if (!content && !json_object_get(message, "tool_calls") &&
        !json_object_get(message, "reasoning_content"))
        return fail_input(error, "it has no content. Add that, or remove the message.");
    json_t *text = !content                 ? json_string("")
                   : json_is_array(content) ? join_parts(content, error)
                                            : value_as_text(content, "content", error);
    return json_object_set_new(message, "content", text) == 0;
}

static json_t *read_call(json_t *given, Error *error) {
    json_t *call = tidy(given, false, error);
    json_t *inner = json_object_get(call, "function");
    if (inner && json_object_set_new(call, "function", inner = tidy(inner, false, error)) != 0)
        inner = json_null();
    if (json_string_at(inner ? inner : call, "name"))
        return call;
    json_decref(call);
    error_set(
        error, ERROR_INPUT,
        "a tool call has no name. Write {\"function\": {\"name\": ..., \"arguments\": ...}}.");
    return NULL;
}

static bool read_calls(json_t *message, Error *error) {
    // ShareGPT has a role for a call, and OpenAI's older format a key.
    const char *key = has_role(message, "function_call") ? "content" : "function_call";
    if (json_object_get(message, key)) {
        json_t *call =
            value_as_json(json_object_get(message, key), JSON_OBJECT, "function_call", error);
        json_object_del(message, key);
        if (!call)
            return false;
        json_object_update_new(message,
                               json_pack("{s:s, s:[{s:s, s:o}]}", "role", "assistant", "tool_calls",
                                         "type", "function", "function", call));
    }
    if (!json_object_get(message, "tool_calls"))
        return true;
    json_t *given =
        value_as_json(json_object_get(message, "tool_calls"), JSON_ARRAY, "tool_calls", error);
    json_t *calls = json_array();
    bool ok = given != NULL;
    for (size_t i = 0; ok && i < json_array_size(given); i++)
        ok = json_array_append_new(calls, read_call(json_array_get(given, i), error)) == 0;
    json_object_set_new(message, "tool_calls", calls);
    if (json_array_size(calls) == 0) // some templates take the key alone for a call
        json_object_del(message, "tool_calls");
    json_decref(given);
    return ok;
}

// Templates read it under two names, and data has three.
static void read_reasoning(json_t *message) {
    static const char *const names[] = {"reasoning", "thinking", "reasoning_content"};
    json_t *reasoning = NULL;
    for (int i = 0; i < COUNT_OF(names); i++)
        reasoning =
            json_string_at(message, names[i]) ? json_object_get(message, names[i]) : reasoning;
    const char *content = json_string_at(message, "content");
    if (json_string_length(reasoning) == 0 && content && strstr(content, "</think>")) {
        json_object_del(message, "reasoning_content"); // it would add a second, empty block
    } else if (reasoning) {
        json_object_set(message, "reasoning_content", reasoning);
        json_object_set(message, "thinking", reasoning);
    }
}

bool messages_read(json_t *list, const char *column, json_t *messages, Error *error) {
    json_t *given = value_as_json(list, JSON_ARRAY, column, error);
    bool ok = given != NULL;
    for (size_t i = 0; ok && i < json_array_size(given); i++) {
        if (json_is_null(json_array_get(given, i)))
            continue;
        json_t *message = tidy(json_array_get(given, i), true, error);
        if (message)
            read_reasoning(message);
        ok = message && read_role(message, error) && read_calls(message, error) &&
             read_content(message, error);
        json_array_append_new(messages, message);
        if (!ok)
            error_context(error, "%s, message %zu", column, i + 1);
    }
    json_decref(given);
    return ok;
}

bool messages_parse_arguments(json_t *messages) {
    bool changed = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *calls = json_object_get(json_array_get(messages, i), "tool_calls");
        for (size_t j = 0; j < json_array_size(calls); j++) {
            json_t *call = json_array_get(calls, j);
            call = json_object_get(call, "function") ? json_object_get(call, "function") : call;
            if (json_string_at(call, "arguments"))
                changed |= json_object_set_new(call, "arguments",
                                               value_as_json(json_object_get(call, "arguments"),
                                                             JSON_OBJECT, "", &(Error){0})) == 0;
        }
    }
    return changed;
}
