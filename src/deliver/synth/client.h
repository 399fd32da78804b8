// Many POST requests at once on one thread, through libcurl. Redirects are never followed.
#pragma once

#include "base/strings.h"

typedef struct Client Client;

typedef enum {
    DELIVERY_ANSWERED,    // with any status
    DELIVERY_BROKEN,      // timed out or cut off
    DELIVERY_UNREACHABLE, // nothing listens
    DELIVERY_IMPOSSIBLE,  // a bad address or certificate
} Delivery;

typedef struct {
    int64_t slot;
    Delivery delivery;
    const char *fault; // why it wasn't answered
    int status;
    double retry_after; // seconds, or 0
    const Text *body;   // valid until the slot's next request
} Response;

Client *client_open(int64_t slots, double timeout_seconds); // 0 for no time-out
// The slot must be free. `key` may be NULL.
void client_post(Client *client, int64_t slot, const char *url, const char *key, const char *body);
// Waits up to `seconds` for one request to end, which frees its slot. It may return sooner.
bool client_receive(Client *client, double seconds, Response *response);
void client_close(Client *client); // abandons what is under way
