// Normalisation, forward and backward.
#include "device/cpu/vector/level.h"

// The parameters' gradients are summed in parts, whose number doesn't depend on the threads.
enum { PART_ROWS = 32, MOST_PARTS = 128 };

typedef struct {
    float mean, inverse_deviation;
} Moments;

ALWAYS_INLINE Moments measure(const Normalisation *norm, Row x) {
    float mean = 0;
    if (norm->centred) {
        Floats sum = {0};
        for (int64_t col = 0; col < x.size; col += LANES)
            sum += row_load(x, col);
        mean = floats_sum(sum) / (float)x.size;
    }
    Floats squares = {0};
    for (int64_t col = 0; col < x.size; col += LANES) {
        Floats centred = floats_first(row_load(x, col) - mean, x.size - col, 0);
        squares += centred * centred;
    }
    return (Moments){mean, 1 / sqrtf(floats_sum(squares) / (float)x.size + norm->epsilon)};
}

static void forward_rows(const Op *op, int64_t first, int64_t end) {
    const Normalisation norm = op->norm.norm;
    int64_t width = norm.weight.cols;
    Row weight = row_of_floats(host_at(norm.weight, 0, 0), width);
    Row bias = row_if_there(norm.bias, 0);
    for (int64_t row = first; row < end; row++)
        for (int64_t run = 0; run < norm.x.cols; run += width) {
            Row x = row_part(row_of(norm.x, row), run, width);
            Row out = row_part(row_of(op->norm.out, row), run, width);
            Moments moments = measure(&norm, x);
            for (int64_t col = 0; col < width; col += LANES) {
                Floats value = (row_load(x, col) - moments.mean) * moments.inverse_deviation *
                               (row_load(weight, col) + norm.weight_offset);
                row_store(out, col, bias.data == NULL ? value : value + row_load(bias, col));
            }
        }
}

static void forward(const KernelContext *context, const Op *op) {
    cpu_run_rows(context, op, op->norm.out.rows, op->norm.out.cols, forward_rows);
}

typedef struct {
    const NormBackwardArgs *args;
    int64_t parts;
    Matrix sums; // a row a part for the weight's gradient, then as many for the bias's; optional
} BackwardJob;

static int64_t count_parts(const NormBackwardArgs *args) {
    return size_min(size_divide_up(args->norm.x.rows, PART_ROWS), MOST_PARTS);
}

static int64_t backward_workspace(const void *state, const Op *op) {
    (void)state;
    const NormBackwardArgs *args = &op->norm_backward;
    if (!tensor_exists(args->d_weight) && !tensor_exists(args->d_bias))
        return 0;
    return 2 * count_parts(args) * args->norm.weight.cols * type_size(TYPE_F32);
}

ALWAYS_INLINE void run_backward(const NormBackwardArgs *args, int64_t row, int64_t run,
                                Row d_weight, Row d_bias) {
    const Normalisation *norm = &args->norm;
    int64_t width = norm->weight.cols;
    Row weight = row_of_floats(host_at(norm->weight, 0, 0), width);
    Row x = row_part(row_of(norm->x, row), run, width);
    Row d_out = row_part(row_of(args->d_out, row), run, width);
    Row d_x = row_part(row_of(args->d_x, row), run, width);
    Moments moments = measure(norm, x);
    Floats gradients = {0};
    Floats products = {0};
    for (int64_t col = 0; col < width; col += LANES) {
        Floats unit = (row_load(x, col) - moments.mean) * moments.inverse_deviation;
        Floats incoming = row_load(d_out, col);
        Floats gradient = incoming * (row_load(weight, col) + norm->weight_offset);
        gradients += gradient;
        products += gradient * unit;
        if (d_weight.data != NULL)
            row_update(d_weight, col, incoming * unit, true);
        if (d_bias.data != NULL)
            row_update(d_bias, col, incoming, true);
    }
    float mean_gradient = norm->centred ? floats_sum(gradients) / (float)width : 0;
    float mean_product = floats_sum(products) / (float)width;
    for (int64_t col = 0; col < width; col += LANES) {
        Floats unit = (row_load(x, col) - moments.mean) * moments.inverse_deviation;
        Floats gradient = row_load(d_out, col) * (row_load(weight, col) + norm->weight_offset);
        row_update(d_x, col,
                   (gradient - mean_gradient - unit * mean_product) * moments.inverse_deviation,
                   args->accumulate);
    }
}

// The zeroed row in which a part sums a gradient, if that gradient is wanted.
static Row start_sum(const BackwardJob *job, Tensor gradient, int64_t row) {
    if (!tensor_exists(gradient))
        return (Row){0};
    memset(matrix_floats(job->sums, row), 0, job->sums.pitch);
    return row_in(job->sums, row);
}

static void backward_part(const void *data, int64_t part, char *room) {
    (void)room;
    const BackwardJob *job = data;
    const NormBackwardArgs args = *job->args;
    Tensor x = args.norm.x;
    Row d_weight = start_sum(job, args.d_weight, part);
    Row d_bias = start_sum(job, args.d_bias, job->parts + part);
    int64_t end = (part + 1) * x.rows / job->parts;
    for (int64_t row = part * x.rows / job->parts; row < end; row++)
        for (int64_t run = 0; run < x.cols; run += args.norm.weight.cols)
            run_backward(&args, row, run, d_weight, d_bias);
}

static void add_parts(Tensor gradient, const BackwardJob *job, int64_t first_row) {
    for (int64_t part = 0; tensor_exists(gradient) && part < job->parts; part++)
        for (int64_t col = 0; col < gradient.cols; col += LANES)
            row_update(row_of(gradient, 0), col, row_load(row_in(job->sums, first_row + part), col),
                       true);
}

static void backward(const KernelContext *context, const Op *op) {
    const NormBackwardArgs *args = &op->norm_backward;
    if (tensor_count(args->norm.x) == 0)
        return;
    BackwardJob job = {.args = args, .parts = count_parts(args)};
    job.sums = matrix_dense(context->workspace.buffer->handle, TYPE_F32, 2 * job.parts,
                            args->norm.weight.cols);
    cpu_run(context->state, (CpuTasks){.run = backward_part,
                                       .job = &job,
                                       .count = job.parts,
                                       .cycles = (double)tensor_count(args->norm.x)});
    add_parts(args->d_weight, &job, 0);
    add_parts(args->d_bias, &job, job.parts);
}

void AT_LEVEL(vector_add_norm)(Kernel *kernels) {
    kernels[OP_NORM] = (Kernel){.run = forward};
    kernels[OP_NORM_BACKWARD] = (Kernel){backward, backward_workspace};
}
