// The state of the GPU back end, and how an operation becomes launches of kernels.
#pragma once

#include "base/alloc.h"
#include "device/gpu/programs.h"

typedef struct Job Job;
typedef void GpuOperation(Job *job, const Op *op);

// With an empty name, the program itself.
typedef struct {
    Program program;
    const char *name;
    void *handle;
} Loaded;

typedef struct {
    const GpuDriver *driver;
    GpuContext *context;
    GpuInfo info;
    GpuOperation *operations[OP_KINDS];
    TileMode tile_mode;
    bool uses_library;
    char *cache_folder; // may be NULL
    Loaded *loaded;
    int64_t loaded_count, loaded_capacity;
    int64_t imagined_memory; // without a driver
} Gpu;

// Compiles at first use, through the disk cache. NULL after a failure.
void *gpu_kernel(Gpu *gpu, Program program, const char *name, Error *error);

// One operation. Without a context nothing is launched, and only the workspace is measured.
struct Job {
    Gpu *gpu;
    const KernelContext *context;
    int64_t workspace_bytes;
};

Tensor job_take(Job *job, NumberType type, int64_t rows, int64_t cols);

typedef struct {
    enum { ARGUMENT_TENSOR, ARGUMENT_INTEGER, ARGUMENT_FLOAT } kind;
    Tensor tensor;
    int64_t integer;
    float number;
} Argument;

#define T(value)                                                                                   \
    { ARGUMENT_TENSOR, .tensor = (value) }
#define I(value)                                                                                   \
    { ARGUMENT_INTEGER, .integer = (int64_t)(value) }
#define F(value)                                                                                   \
    { ARGUMENT_FLOAT, .number = (float)(value) }

typedef struct {
    int64_t x, y, z;
} Groups;

void job_launch(Job *job, Program program, const char *name, Groups groups,
                const Argument *arguments, int count);

// The arguments are T, I and F for a kernel's TENSOR, i64 and float.
#define LAUNCH(job, program, name, groups, ...)                                                    \
    job_launch(job, program, name, groups, (const Argument[]){__VA_ARGS__},                        \
               sizeof((const Argument[]){__VA_ARGS__}) / sizeof(Argument))

void gpu_add_elementwise(GpuOperation **operations);
void gpu_add_rows(GpuOperation **operations);
void gpu_add_products(GpuOperation **operations);

// What one file's operations lend to another's.
void gpu_add(Job *job, AddArgs args);
void gpu_sum_rows(Job *job, Tensor total, Tensor x);
Tensor gpu_take_partial_sums(Job *job, int64_t rows, int64_t cols);
Groups gpu_groups_for_quads(Tensor tensor);
// out[i] = the dot product of the i-th runs of `width` columns of a and b.
void gpu_dot_runs(Job *job, Tensor out, Tensor a, Tensor b, int64_t width);
Tensor gpu_chain_rows(Job *job, Tensor indices);

static inline Tensor as_row(Tensor dense) {
    return tensor_exists(dense) ? tensor_view(dense, 0, 1, tensor_count(dense)) : dense;
}
