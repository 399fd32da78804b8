// Chats as people store them, turned into the messages that templates expect.
#pragma once

#include "base/json.h"

// Appends to `messages`. `list` may also be a string that holds the list as JSON.
bool messages_read(json_t *list, const char *column, json_t *messages, Error *error);
void messages_add(json_t *messages, const char *role, json_t *content);
// Replaces tool calls' arguments that are JSON in a string by their value; false if there are none.
bool messages_parse_arguments(json_t *messages);

// Both return a new reference, or NULL with the error set.
json_t *value_as_text(json_t *value, const char *column, Error *error); // a whole number counts
json_t *value_as_json(json_t *value, json_type type, const char *column, Error *error);
