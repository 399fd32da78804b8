// A device, its stream of operations and its memory.
//
// A device starts out dry: tensors can be taken and operations issued, but they are only counted.
// The caller rehearses its largest work that way; device_commit then allocates, once, exactly what
// the rehearsal needed. After that, taking more is a broken invariant.
#pragma once

#include "device/ops.h"

typedef struct Device Device;
typedef struct Stream Stream;

// Each part is one buffer, used as a stack.
typedef enum {
    MEMORY_WEIGHTS,
    MEMORY_MASTER_WEIGHTS,
    MEMORY_GRADIENTS,
    MEMORY_OPTIMISER,
    MEMORY_SAVED,     // activations kept from the forward pass for the backward pass
    MEMORY_SCRATCH,   // a layer's temporaries
    MEMORY_INPUTS,    // the batch, and constant tables
    MEMORY_EXCHANGE,  // gathered weights, and gradients on their way to other ranks
    MEMORY_WORKSPACE, // the kernels' own
    MEMORY_PARTS
} MemoryPart;

// `name` is auto, cpu or reference.
Device *device_open(const char *name, int threads, Error *error);
void device_close(Device *device);
const char *device_description(const Device *device); // the kernels chosen, in one line
bool device_has_bf16(const Device *device);           // whether bf16 products beat f32 ones
int64_t device_free_bytes(const Device *device);      // what a commit could get now
Stream *device_stream(Device *device);

// A dense tensor, aligned to 64 bytes. Memory is zero until first written.
Tensor device_take(Device *device, MemoryPart part, NumberType type, int64_t rows, int64_t cols);
// Makes the next tensor start at a mark, which gives back all that was taken since.
int64_t device_mark(const Device *device, MemoryPart part);
void device_rewind(Device *device, MemoryPart part, int64_t mark);
// Drops a dry device's tensors and counts, for a rehearsal with other settings.
void device_forget(Device *device);

const char *memory_part_name(MemoryPart part);
int64_t device_part_bytes(const Device *device, MemoryPart part); // the most that it ever held
int64_t device_total_bytes(const Device *device);
bool device_commit(Device *device, Error *error);
bool device_is_dry(const Device *device);
// Where the network reads or writes a dense tensor, once the operations on it have run.
void *device_address(Device *device, Tensor tensor);

// The operation may run later, in order with the stream's others.
void stream_run(Stream *stream, const Op *op);
// Has the host make this call after each operation, to keep its transfers moving.
void stream_call_between(Stream *stream, void (*call)(void *context), void *context);
// Waits for all operations so far. A device's failure is sticky, and reported here.
bool stream_wait(Stream *stream, Error *error);

typedef struct {
    int64_t calls;
    OpCost cost;
    double seconds; // 0 while dry
} OpTotals;

// What a kind of operation has added up to, since the device was opened or committed.
OpTotals stream_totals(const Stream *stream, OpKind kind);
