// What a back end provides. Only code under device/ includes this.
#pragma once

#include "device/device.h"

struct Buffer {
    void *handle; // the back end's; on the host, the address
    int64_t size;
};

typedef struct {
    void *state;      // Backend.state
    Tensor workspace; // dense and 64-byte aligned; at least what Kernel.workspace asked for
    Error *error;     // where a kernel reports a failure, which then sticks
} KernelContext;

typedef struct {
    void (*run)(const KernelContext *context, const Op *op);
    // Bytes; NULL for none. Reads shapes only, and never falls as the tokens of a batch rise.
    int64_t (*workspace)(const void *state, const Op *op);
} Kernel;

typedef struct {
    Kernel kernels[OP_KINDS];
    void *state;
    char description[200];
    bool has_bf16;
    int64_t (*free_bytes)(const void *state);
    // Zero-filled and, on the host, resident, so that a later step can't run out of pages.
    bool (*allocate)(void *state, Buffer *buffer, Error *error);
    void (*release)(void *state, Buffer *buffer);
    void (*close)(void *state); // may be NULL
} Backend;

// Fills in host memory and the plain scalar version of every kernel.
void reference_backend_open(Backend *backend);
// The reference, overridden with tuned kernels.
bool cpu_backend_open(Backend *backend, int threads, Error *error);
