#include "device/backend.h"

#include "base/alloc.h"
#include "base/console.h"

enum { TENSOR_ALIGNMENT = 64 };

struct Stream {
    Device *device;
    Error failure;
    OpTotals totals[OP_KINDS];
    void (*between)(void *context);
    void *between_context;
};

struct Device {
    Backend backend;
    Stream stream;
    Buffer buffers[MEMORY_PARTS];
    int64_t used[MEMORY_PARTS];
    bool committed;
};

Device *device_open(const char *name, int threads, Error *error) {
    Device *device = alloc_zeroed(1, sizeof *device);
    device->stream.device = device;
    if (strcmp(name, "reference") == 0) {
        reference_backend_open(&device->backend);
    } else if (!cpu_backend_open(&device->backend, threads, error)) {
        free(device);
        return NULL;
    }
    return device;
}

void device_close(Device *device) {
    if (!device)
        return;
    for (int part = 0; part < MEMORY_PARTS; part++)
        if (device->buffers[part].handle)
            device->backend.release(device->backend.state, &device->buffers[part]);
    if (device->backend.close)
        device->backend.close(device->backend.state);
    free(device);
}

const char *device_description(const Device *device) {
    return device->backend.description;
}

bool device_has_bf16(const Device *device) {
    return device->backend.has_bf16;
}

int64_t device_free_bytes(const Device *device) {
    return device->backend.free_bytes(device->backend.state);
}

Stream *device_stream(Device *device) {
    return &device->stream;
}

static void require_bytes(Device *device, MemoryPart part, int64_t bytes) {
    Buffer *buffer = &device->buffers[part];
    INVARIANT(!device->committed || bytes <= buffer->size);
    buffer->size = size_max(buffer->size, size_round_up(bytes, TENSOR_ALIGNMENT));
}

Tensor device_take(Device *device, MemoryPart part, NumberType type, int64_t rows, int64_t cols) {
    Tensor tensor = {&device->buffers[part], device->used[part], type, rows, cols, cols};
    device->used[part] += size_round_up(tensor_bytes(tensor), TENSOR_ALIGNMENT);
    require_bytes(device, part, device->used[part]);
    return tensor;
}

int64_t device_mark(const Device *device, MemoryPart part) {
    return device->used[part];
}

void device_rewind(Device *device, MemoryPart part, int64_t mark) {
    INVARIANT(mark <= device->buffers[part].size);
    device->used[part] = mark;
}

void device_forget(Device *device) {
    INVARIANT(!device->committed);
    memset(device->buffers, 0, sizeof device->buffers);
    memset(device->used, 0, sizeof device->used);
    memset(device->stream.totals, 0, sizeof device->stream.totals);
}

const char *memory_part_name(MemoryPart part) {
    static const char *const names[MEMORY_PARTS] = {
        [MEMORY_WEIGHTS] = "weights",           [MEMORY_MASTER_WEIGHTS] = "master weights",
        [MEMORY_GRADIENTS] = "gradients",       [MEMORY_OPTIMISER] = "optimiser state",
        [MEMORY_SAVED] = "saved activations",   [MEMORY_SCRATCH] = "temporaries",
        [MEMORY_INPUTS] = "batch and tables",   [MEMORY_EXCHANGE] = "exchange buffers",
        [MEMORY_WORKSPACE] = "kernel workspace"};
    return names[part];
}

int64_t device_part_bytes(const Device *device, MemoryPart part) {
    return device->buffers[part].size;
}

int64_t device_total_bytes(const Device *device) {
    int64_t total = 0;
    for (int part = 0; part < MEMORY_PARTS; part++)
        total += device->buffers[part].size;
    return total;
}

bool device_commit(Device *device, Error *error) {
    INVARIANT(!device->committed);
    device->committed = true;
    memset(device->stream.totals, 0, sizeof device->stream.totals);
    for (int part = 0; part < MEMORY_PARTS; part++)
        if (device->buffers[part].size > 0 &&
            !device->backend.allocate(device->backend.state, &device->buffers[part], error))
            return false;
    return true;
}

bool device_is_dry(const Device *device) {
    return !device->committed;
}

void *device_address(Device *device, Tensor tensor) {
    INVARIANT(device->committed && tensor_is_dense(tensor));
    return (char *)tensor.buffer->handle + tensor.offset;
}

void stream_call_between(Stream *stream, void (*call)(void *context), void *context) {
    stream->between = call;
    stream->between_context = context;
}

void stream_run(Stream *stream, const Op *op) {
    Device *device = stream->device;
    const Kernel *kernel = &device->backend.kernels[op->kind];
    if (kernel->workspace)
        require_bytes(device, MEMORY_WORKSPACE, kernel->workspace(device->backend.state, op));

    OpTotals *totals = &stream->totals[op->kind];
    OpCost cost = op_cost(op);
    totals->calls++;
    totals->cost.flops += cost.flops;
    totals->cost.bytes += cost.bytes;
    if (!device->committed || stream->failure.kind != ERROR_NONE)
        return;

    Buffer *workspace = &device->buffers[MEMORY_WORKSPACE];
    int64_t floats = workspace->size / type_size(TYPE_F32);
    KernelContext context = {
        device->backend.state, {workspace, 0, TYPE_F32, 1, floats, floats}, &stream->failure};
    double start = clock_seconds();
    kernel->run(&context, op);
    totals->seconds += clock_seconds() - start;
    if (stream->between)
        stream->between(stream->between_context);
}

bool stream_wait(Stream *stream, Error *error) {
    if (stream->failure.kind == ERROR_NONE)
        return true;
    *error = stream->failure;
    return false;
}

OpTotals stream_totals(const Stream *stream, OpKind kind) {
    return stream->totals[kind];
}
