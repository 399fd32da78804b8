// Reads a chat completion, and keeps all that is doubtful out of the training data.
#include "deliver/synth/reply.h"

#include "base/alloc.h"
#include "base/json.h"
#include "base/settings_table.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define BLANKS " \t\r\n"
#define THINK_START "<think>"
#define THINK_END "</think>"

// A key shorter than KEY_PIECE is a stand-in such as EMPTY, which an honest answer may contain.
enum { KEY_PIECE = 8, LONGEST_QUOTE = 300 };

// Servers echo keys whole or in part, so any piece of it is starred out.
static void append_quote(Text *out, const char *text, const char *key) {
    int64_t length = (int64_t)strlen(text);
    int64_t piece = key ? size_min((int64_t)strlen(key), KEY_PIECE) : 0;
    int64_t hidden_until = 0;
    for (int64_t at = 0; at < size_min(length, LONGEST_QUOTE); at++) {
        if (key && at + piece <= length && memmem(key, strlen(key), text + at, piece))
            hidden_until = at + piece;
        bool is_control = iscntrl((unsigned char)text[at]);
        text_append(out, at < hidden_until ? "*" : is_control ? " " : text + at, 1);
    }
}

static Reply reject(ReplyKind kind, const char *cause, const char *quote, const Role *role) {
    Reply reply = {kind};
    Text text = {0};
    text_printf(&text, "%s%s", cause, quote ? ": " : "");
    append_quote(&text, quote ? quote : "", role->key);
    snprintf(reply.cause, sizeof reply.cause, "%s", text_string(&text));
    text_free(&text);
    return reply;
}

// Each server has a place of its own for it.
static const char *error_message(const json_t *body) {
    const char *places[] = {json_string_at(json_object_get(body, "error"), "message"),
                            json_string_at(body, "error"), json_string_at(body, "message"),
                            json_string_at(body, "detail")};
    for (int i = 0; i < COUNT_OF(places); i++)
        if (places[i])
            return places[i];
    return NULL;
}

static Reply read_failure(int status, const json_t *body, const Role *role) {
    bool denied = status == 401 || status == 403;
    bool missing = status == 404 || status == 405;
    const char *meaning = denied && role->key ? ", it refuses the key (check api_key_env)"
                          : denied            ? ", it wants a key (set api_key_env)"
                          : missing ? " (check the model's name, and that base_url ends in /v1)"
                          : status / 100 == 3
                              ? ", a redirect, which firn doesn't follow (give the final base_url)"
                              : "";
    ReplyKind kind = *meaning || status == 402 || status == 407 ? REPLY_HOPELESS
                     : status == 429                            ? REPLY_THROTTLED
                     : status == 408 || status >= 500           ? REPLY_UNAVAILABLE
                                                                : REPLY_REFUSED;
    char cause[128];
    snprintf(cause, sizeof cause, "HTTP %d%s", status, meaning);
    return reject(kind, cause, denied ? NULL : error_message(body), role);
}

static json_t *trimmed(const char *text, size_t length) {
    size_t start = 0;
    // Indentation may be meant, but not empty lines or the space that some tokenizers put first.
    for (size_t at = 0; at < length && strchr(BLANKS, text[at]); at++)
        start = text[at] == '\n' ? at + 1 : start;
    start += strspn(text + start, " ") == 1;
    while (length > start && strchr(BLANKS, text[length - 1]))
        length--;
    return start < length ? json_stringn(text + start, length - start) : NULL;
}

// A server without a reasoning parser leaves the thinking in the content, and its opening tag too
// unless the chat template has written that.
static void split_reasoning(const json_t *message, const char *text, Reply *reply) {
    const char *first = text + strspn(text, BLANKS);
    bool opens = string_starts_with(first, THINK_START);
    const char *opening = strstr(text, THINK_START);
    const char *closing = strstr(text, THINK_END);
    const char *apart = json_string_at(message, "reasoning_content");
    apart = apart ? apart : json_string_at(message, "reasoning");
    if (closing && (opens || (!apart && (!opening || opening > closing)))) {
        const char *thought = opens ? first + strlen(THINK_START) : first;
        const char *answer = closing + strlen(THINK_END);
        reply->reasoning = trimmed(thought, closing - thought);
        reply->content = trimmed(answer, strlen(answer));
    } else if (!opens) {
        reply->reasoning = apart ? trimmed(apart, strlen(apart)) : NULL;
        reply->content = trimmed(text, strlen(text));
    }
}

static bool holds_key(const json_t *string, const char *key) {
    if (!string || !key)
        return false;
    char *sought = alloc_format("%s%s", strlen(key) < KEY_PIECE ? "Bearer " : "", key);
    bool found = strstr(json_string_value(string), sought) != NULL;
    free(sought);
    return found;
}

static const char *find_flaw(const Reply *reply, const Role *role) {
    const char *text = json_string_value(reply->content);
    if (!text)
        return "the answer is empty";
    if (holds_key(reply->content, role->key) || holds_key(reply->reasoning, role->key))
        return "the answer contains the key";
    if (role->pattern && regexec(role->pattern, text, 0, NULL, 0) != 0)
        return "the answer doesn't fit must_match";
    const char *format = json_string_at(json_object_get(role->fields, "response_format"), "type");
    if (!format || !setting_word_in(format, "json_object json_schema"))
        return NULL;
    json_t *parsed = json_loads(text, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    bool is_json = parsed != NULL;
    json_decref(parsed);
    return is_json ? NULL : "the answer is not the JSON that response_format asks for";
}

static Reply read_completion(const json_t *body, const Role *role) {
    const json_t *choice = json_array_get(json_object_get(body, "choices"), 0);
    const json_t *message = json_object_get(choice, "message");
    const json_t *content = json_object_get(message, "content");
    const char *finish = json_string_at(choice, "finish_reason");
    if (!json_is_object(message))
        return reject(REPLY_UNAVAILABLE, "the reply is no chat completion", error_message(body),
                      role);
    if (finish && strcmp(finish, "length") == 0)
        return reject(REPLY_CUT_OFF, "the answer was cut off (raise max_tokens)", NULL, role);
    if (!finish || !*finish ||
        !setting_word_in(finish, "stop eos eos_token stop_sequence end_turn"))
        return reject(REPLY_UNUSABLE, "the answer did not end by itself; its finish_reason",
                      finish ? finish : "none", role);
    const char *text = json_is_string(content) ? json_string_value(content) : "";
    if (strlen(text) != json_string_length(content))
        return reject(REPLY_UNUSABLE, "the answer holds a zero byte", NULL, role);
    Reply reply = {REPLY_USABLE};
    split_reasoning(message, text, &reply);
    const char *flaw = find_flaw(&reply, role);
    if (!flaw)
        return reply;
    reply_free(&reply);
    return reject(REPLY_UNUSABLE, flaw, NULL, role);
}

static int64_t tokens_at(const json_t *body, const char *key) {
    return size_min(size_max(json_integer_at(json_object_get(body, "usage"), key), 0), INT32_MAX);
}

Reply reply_read(const Response *response, const Role *role) {
    static const ReplyKind undelivered[] = {[DELIVERY_BROKEN] = REPLY_UNAVAILABLE,
                                            [DELIVERY_UNREACHABLE] = REPLY_UNREACHABLE,
                                            [DELIVERY_IMPOSSIBLE] = REPLY_HOPELESS};
    if (response->delivery != DELIVERY_ANSWERED)
        return reject(undelivered[response->delivery], response->fault, NULL, role);
    json_t *body = json_parse(text_string(response->body), response->body->length, 0, NULL);
    Reply reply = response->status == 200 ? read_completion(body, role)
                                          : read_failure(response->status, body, role);
    reply.prompt_tokens = tokens_at(body, "prompt_tokens");
    reply.completion_tokens = tokens_at(body, "completion_tokens");
    json_decref(body);
    return reply;
}

void reply_free(Reply *reply) {
    json_decref(reply->content);
    json_decref(reply->reasoning);
}
