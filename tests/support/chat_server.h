// An OpenAI-compatible server on the loopback interface, whose answers the test decides.
#pragma once

#include "base/json.h"

typedef struct {
    int client;
    const char *head; // the request line and the headers
    json_t *body;
    const char *model, *question; // the latter is the last message's content
    int attempt;                  // how often this very body has come, from 1
} ChatRequest;

// Runs on a thread of its own for each request, so it must not assert.
typedef void ChatHandler(const ChatRequest *request);

typedef struct ChatServer ChatServer;

ChatServer *chat_server_start(ChatHandler *handler);
const char *chat_server_url(const ChatServer *server); // a base_url
// Returns a list of all requests, each with its `head`, `body` and `time`.
json_t *chat_server_stop(ChatServer *server);

void chat_send(const ChatRequest *request, int status, const char *headers, const char *body);
void chat_answer(const ChatRequest *request, const char *content, const char *finish_reason);
void chat_hang(const ChatRequest *request); // until the client has gone
