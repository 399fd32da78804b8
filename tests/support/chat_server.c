// Accepts connections, reads one request from each, and logs it.
#include "support/chat_server.h"

#include "base/console.h"
#include "base/process.h"
#include "support/support.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

struct ChatServer {
    int listener;
    char *url;
    ChatHandler *handler;
    pthread_t thread;
    pthread_mutex_t lock;
    json_t *log;
    atomic_int connections;
};

typedef struct {
    ChatServer *server;
    int client;
} Connection;

static json_t *read_request(int client, Text *text) {
    char block[4096];
    for (ssize_t got; (got = read(client, block, sizeof block)) > 0;) {
        text_append(text, block, got);
        const char *gap = strstr(text->bytes, "\r\n\r\n");
        json_t *body = gap ? json_loads(gap, 0, NULL) : NULL;
        if (body) {
            text_truncate(text, gap - text->bytes);
            return body;
        }
    }
    return NULL;
}

static int log_request(ChatServer *server, const char *head, const json_t *body) {
    int attempt = 1;
    pthread_mutex_lock(&server->lock);
    for (size_t i = 0; i < json_array_size(server->log); i++)
        attempt += json_equal(json_object_get(json_array_get(server->log, i), "body"), body);
    json_array_append_new(server->log, json_pack("{s:s, s:o, s:f}", "head", head, "body",
                                                 json_deep_copy(body), "time", clock_seconds()));
    pthread_mutex_unlock(&server->lock);
    return attempt;
}

static void *serve(void *argument) {
    Connection connection = *(Connection *)argument;
    free(argument);
    Text head = {0};
    json_t *body = read_request(connection.client, &head);
    const json_t *messages = json_object_get(body, "messages");
    if (body)
        connection.server->handler(&(ChatRequest){
            connection.client, head.bytes, body, json_string_at(body, "model"),
            json_string_at(json_array_get(messages, json_array_size(messages) - 1), "content"),
            log_request(connection.server, head.bytes, body)});
    json_decref(body);
    text_free(&head);
    close(connection.client);
    connection.server->connections--;
    return NULL;
}

static void *listen_for_clients(void *argument) {
    ChatServer *server = argument;
    for (int client; (client = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        Connection *connection = alloc_zeroed(1, sizeof *connection);
        *connection = (Connection){server, client};
        server->connections++;
        pthread_t thread;
        INVARIANT(pthread_create(&thread, NULL, serve, connection) == 0);
        pthread_detach(thread);
    }
    return NULL;
}

ChatServer *chat_server_start(ChatHandler *handler) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
                listen(listener, 64) == 0 &&
                getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ==
                    0);
    setenv("no_proxy", "127.0.0.1", 1);
    ChatServer *server = alloc_zeroed(1, sizeof *server);
    *server =
        (ChatServer){listener, alloc_format("http://127.0.0.1:%d/v1", ntohs(address.sin_port)),
                     handler, .log = json_array()};
    pthread_mutex_init(&server->lock, NULL);
    pthread_create(&server->thread, NULL, listen_for_clients, server);
    return server;
}

const char *chat_server_url(const ChatServer *server) {
    return server->url;
}

json_t *chat_server_stop(ChatServer *server) {
    shutdown(server->listener, SHUT_RDWR);
    pthread_join(server->thread, NULL);
    close(server->listener);
    while (server->connections > 0)
        process_sleep(0.001);
    json_t *log = server->log;
    pthread_mutex_destroy(&server->lock);
    free(server->url);
    free(server);
    return log;
}

void chat_send(const ChatRequest *request, int status, const char *headers, const char *body) {
    char *response =
        alloc_format("HTTP/1.1 %d -\r\nConnection: close\r\nContent-Length: %zu\r\n%s\r\n%s",
                     status, strlen(body), headers, body);
    send(request->client, response, strlen(response), MSG_NOSIGNAL);
    free(response);
}

void chat_answer(const ChatRequest *request, const char *content, const char *finish_reason) {
    json_t *reply = json_pack("{s:[{s:{s:s, s:s?}, s:s?}], s:{s:i}}", "choices", "message", "role",
                              "assistant", "content", content, "finish_reason", finish_reason,
                              "usage", "completion_tokens", 3);
    char *body = json_line(reply);
    chat_send(request, 200, "", body);
    free(body);
    json_decref(reply);
}

void chat_hang(const ChatRequest *request) {
    while (read(request->client, &(char){0}, 1) > 0) {
    }
}
