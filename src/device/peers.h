// What a device needs to send tensors straight to other ranks' devices, as NCCL does.
#pragma once

#include "device/tensor.h"

// Stream 0 computes. Channel i keeps its messages in order, and has stream i for the background.
enum { STREAMS = 5, EVENTS = 16 * STREAMS };

typedef struct {
    Tensor tensor; // dense, and not empty
    int peer;
    bool sends;
} Message;

// The mesh's own means, for setting up.
typedef struct {
    int rank, ranks;
    void *context;
    void (*broadcast)(void *context, void *bytes, int64_t size); // rank 0's
    void (*pause)(void *context, bool is_first); // while the host waits for the device
    // For a device that only pretends; see delay.c.
    void (*post)(void *context, int stream, int channel, Message message, void *bytes);
    bool (*has_arrived)(void *context, int stream);
} Peers;
