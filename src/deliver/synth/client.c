// Drives libcurl's multi interface, with one handle for each slot.
#include "deliver/synth/client.h"

#include "base/alloc.h"
#include "base/process.h"
#include "formats/http.h"

#include <curl/curl.h>
#include <math.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum { LARGEST_BODY = 16 << 20, CONNECT_SECONDS = 30 };

typedef struct {
    CURL *curl;
    struct curl_slist *headers; // NULL while the slot is free
    Text body;
    double retry_after;
    time_t retry_date, server_date; // 0 or less where the server gave none
} Slot;

struct Client {
    CURLM *multi;
    Slot *slots;
    int64_t count, busy;
    double timeout;
};

static void read_retry_after(Slot *slot, const char *value) {
    char *end = NULL;
    double seconds = strtod(value, &end);
    if (end > value && !end[strspn(end, " \t\r\n")])
        slot->retry_after = isfinite(seconds) ? seconds : 0;
    else
        slot->retry_date = curl_getdate(value, NULL);
}

static size_t receive_header(char *bytes, size_t item_size, size_t count, void *context) {
    Slot *slot = context;
    char *line = alloc_format("%.*s", (int)(item_size * count), bytes);
    if (strncasecmp(line, "retry-after:", strlen("retry-after:")) == 0)
        read_retry_after(slot, strchr(line, ':') + 1);
    if (strncasecmp(line, "date:", strlen("date:")) == 0)
        slot->server_date = curl_getdate(strchr(line, ':') + 1, NULL);
    free(line);
    return item_size * count;
}

static size_t receive_body(char *bytes, size_t item_size, size_t count, void *context) {
    Slot *slot = context;
    text_append(&slot->body, bytes, (int64_t)(item_size * count));
    return slot->body.length > LARGEST_BODY ? 0 : item_size * count;
}

static void configure(const Client *client, Slot *slot) {
    CURL *curl = slot->curl = curl_easy_init();
    alloc_insist(curl);
    http_set_common_options(curl);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L); // a long answer is silent for minutes
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)ceil(fmin(client->timeout, 1e6) * 1000));
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, slot);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, slot);
    curl_easy_setopt(curl, CURLOPT_PRIVATE, slot);
}

Client *client_open(int64_t slots, double timeout_seconds) {
    INVARIANT(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
    Client *client = alloc_zeroed(1, sizeof *client);
    *client = (Client){curl_multi_init(), alloc_zeroed(slots, sizeof(Slot)), slots,
                       .timeout = timeout_seconds};
    INVARIANT(client->multi);
    for (int64_t i = 0; i < slots; i++)
        configure(client, &client->slots[i]);
    return client;
}

void client_post(Client *client, int64_t slot, const char *url, const char *key, const char *body) {
    Slot *own = &client->slots[slot];
    INVARIANT(!own->headers);
    text_truncate(&own->body, 0);
    *own = (Slot){own->curl, curl_slist_append(NULL, "Content-Type: application/json"), own->body};
    own->headers = curl_slist_append(own->headers, "Expect:"); // saves a round trip
    if (key) {
        char *line = alloc_format("Authorization: Bearer %s", key);
        own->headers = curl_slist_append(own->headers, line);
        free(line);
    }
    curl_easy_setopt(own->curl, CURLOPT_URL, url);
    curl_easy_setopt(own->curl, CURLOPT_HTTPHEADER, own->headers);
    curl_easy_setopt(own->curl, CURLOPT_COPYPOSTFIELDS, body);
    INVARIANT(own->headers && curl_multi_add_handle(client->multi, own->curl) == CURLM_OK);
    client->busy++;
}

static void release(Client *client, Slot *slot) {
    curl_multi_remove_handle(client->multi, slot->curl);
    curl_slist_free_all(slot->headers);
    slot->headers = NULL;
    client->busy--;
}

static Delivery delivery_of(CURLcode code) {
    switch (code) {
    case CURLE_OK:
        return DELIVERY_ANSWERED;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
        return DELIVERY_UNREACHABLE;
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return DELIVERY_IMPOSSIBLE;
    default:
        return DELIVERY_BROKEN;
    }
}

static bool take_finished(Client *client, Response *response) {
    curl_multi_perform(client->multi, &(int){0});
    const CURLMsg *message = curl_multi_info_read(client->multi, &(int){0});
    if (!message || message->msg != CURLMSG_DONE)
        return false;
    CURLcode code = message->data.result;
    char *owner = NULL;
    long status = 0;
    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
    curl_easy_getinfo(message->easy_handle, CURLINFO_RESPONSE_CODE, &status);
    Slot *slot = (void *)owner;
    if (slot->retry_date > 0) // by the server's clock, which may differ from ours
        slot->retry_after =
            difftime(slot->retry_date, slot->server_date > 0 ? slot->server_date : time(NULL));
    const char *fault = code == CURLE_OPERATION_TIMEDOUT ? "no answer in time (request_timeout)"
                        : code == CURLE_WRITE_ERROR      ? "a reply of more than 16 MiB"
                                                         : curl_easy_strerror(code);
    *response = (Response){slot - client->slots, delivery_of(code),          fault,
                           (int)status,          fmax(slot->retry_after, 0), &slot->body};
    release(client, slot);
    return true;
}

bool client_receive(Client *client, double seconds, Response *response) {
    if (take_finished(client, response))
        return true;
    if (client->busy == 0) // libcurl doesn't wait without a socket
        process_sleep(seconds);
    else
        curl_multi_wait(client->multi, NULL, 0, (int)ceil(seconds * 1000), NULL);
    return take_finished(client, response);
}

void client_close(Client *client) {
    for (Slot *slot = client->slots; slot < client->slots + client->count; slot++) {
        if (slot->headers)
            release(client, slot);
        curl_easy_cleanup(slot->curl);
        text_free(&slot->body);
    }
    curl_multi_cleanup(client->multi);
    curl_global_cleanup();
    free(client->slots);
    free(client);
}
