// What a server's response is worth. Nothing that leaves here holds the role's key.
#pragma once

#include "deliver/synth/client.h"
#include "deliver/synth/roles.h"

typedef enum {
    REPLY_USABLE,
    REPLY_CUT_OFF,     // at max_tokens
    REPLY_UNUSABLE,    // empty, filtered, or not in the form that the role asks for
    REPLY_REFUSED,     // the server won't take this request, as when it is too long
    REPLY_UNAVAILABLE, // a time-out, a server's error, or no chat completion at all
    REPLY_THROTTLED,
    REPLY_UNREACHABLE,
    REPLY_HOPELESS, // every request would fare the same
    REPLY_KINDS
} ReplyKind;

typedef struct {
    ReplyKind kind;
    json_t *content, *reasoning; // of a usable one; the reasoning may be NULL
    int64_t prompt_tokens, completion_tokens;
    char cause[512]; // of any other
} Reply;

Reply reply_read(const Response *response, const Role *role);
void reply_free(Reply *reply);
