// Puts an operation's kernels on its stream.
#include "device/gpu/gpu.h"

// As in kernels/views.cl.
typedef struct {
    int64_t offset, rows, cols, stride;
    int32_t type, is_wide;
} Place;

static Place place_of(Tensor tensor) {
    enum { ABSENT, F32, BF16 };
    if (!tensor_exists(tensor))
        return (Place){0};
    int64_t pitch = tensor.rows > 1 ? tensor.stride * type_size(tensor.type) : 0;
    return (Place){tensor.offset,
                   tensor.rows,
                   tensor.cols,
                   tensor.stride,
                   tensor.type == TYPE_BF16 ? BF16 : F32,
                   (tensor.offset | pitch) % 16 == 0};
}

Tensor job_take(Job *job, NumberType type, int64_t rows, int64_t cols) {
    static Buffer nowhere;
    Tensor tensor = {job->context ? job->context->workspace.buffer : &nowhere,
                     job->workspace_bytes,
                     type,
                     rows,
                     cols,
                     cols};
    job->workspace_bytes += size_round_up(tensor_bytes(tensor), 64);
    return tensor;
}

void job_launch(Job *job, Program program, const char *name, Groups groups,
                const Argument *arguments, int count) {
    static void *const no_buffer = NULL;
    const KernelContext *context = job->context;
    if (!context || context->error->kind != ERROR_NONE || groups.x * groups.y * groups.z == 0)
        return;
    KernelLaunch launch = {gpu_kernel(job->gpu, program, name, context->error),
                           {groups.x, groups.y, groups.z},
                           program.threads,
                           program.arena_bytes};
    Place places[MOST_KERNEL_ARGUMENTS];
    KernelArgument *next = launch.arguments;
    for (const Argument *argument = arguments; argument < arguments + count; argument++) {
        INVARIANT(next + 2 <= launch.arguments + MOST_KERNEL_ARGUMENTS);
        if (argument->kind == ARGUMENT_TENSOR) {
            const Buffer *buffer = argument->tensor.buffer;
            places[argument - arguments] = place_of(argument->tensor);
            *next++ = (KernelArgument){buffer ? &buffer->handle : &no_buffer, sizeof(void *)};
            *next++ = (KernelArgument){&places[argument - arguments], sizeof(Place)};
        } else if (argument->kind == ARGUMENT_INTEGER) {
            *next++ = (KernelArgument){&argument->integer, sizeof(int64_t)};
        } else {
            *next++ = (KernelArgument){&argument->number, sizeof(float)};
        }
    }
    launch.argument_count = (int)(next - launch.arguments);
    if (launch.kernel)
        job->gpu->driver->launch(job->gpu->context, context->stream, &launch, context->error);
}
