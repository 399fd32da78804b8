// Normalisation, forward and backward.
#include "device/cpu/vector/level.h"

// The parameters' gradients are summed in parts, whose number doesn't depend on the threads.
enum { PART_ROWS = 32, MOST_PARTS = 128 };

typedef struct {
    float mean, inverse_deviation;
} Moments;

// The usual norm is an RMS norm of whole vectors, between x's type and bf16.
typedef struct {
    bool usual;
    NumberType type; // of x and its gradient
} Form;

static bool is_usual(const Normalisation *norm, Tensor out) {
    return !norm->centred && !tensor_exists(norm->bias) && norm->weight.cols % LANES == 0 &&
           out.type == TYPE_BF16;
}

ALWAYS_INLINE Row weight_of(Form form, const Normalisation *norm) {
    return row_usually(form.usual, TYPE_F32,
                       row_of_floats(host_at(norm->weight, 0, 0), norm->weight.cols));
}

ALWAYS_INLINE Moments measure(Form form, const Normalisation *norm, Row x) {
    float mean = 0;
    if (!form.usual && norm->centred) {
        Floats sum = {0};
        for (int64_t col = 0; col < x.size; col += LANES)
            sum += row_load(x, col);
        mean = floats_sum(sum) / (float)x.size;
    }
    Floats squares = {0};
    for (int64_t col = 0; col < x.size; col += LANES) {
        Floats centred =
            floats_first(row_load(x, col) - mean, form.usual ? LANES : x.size - col, 0);
        squares += centred * centred;
    }
    return (Moments){mean, 1 / sqrtf(floats_sum(squares) / (float)x.size + norm->epsilon)};
}

ALWAYS_INLINE void forward_as(Form form, const Op *op, int64_t first, int64_t end) {
    const Normalisation norm = op->norm.norm;
    int64_t width = norm.weight.cols;
    Matrix inputs = matrix_of(norm.x);
    Matrix outputs = matrix_of(op->norm.out);
    Row weight = weight_of(form, &norm);
    Row bias = form.usual ? (Row){0} : row_if_there(norm.bias, 0);
    for (int64_t row = first; row < end; row++)
        for (int64_t run = 0; run < norm.x.cols; run += width) {
            Row x = row_part(row_usually(form.usual, form.type, row_in(inputs, row)), run, width);
            Row out =
                row_part(row_usually(form.usual, TYPE_BF16, row_in(outputs, row)), run, width);
            Moments moments = measure(form, &norm, x);
            for (int64_t col = 0; col < width; col += LANES) {
                Floats value = (row_load(x, col) - moments.mean) * moments.inverse_deviation *
                               (row_load(weight, col) + norm.weight_offset);
                row_store(out, col, bias.data == NULL ? value : value + row_load(bias, col));
            }
        }
}

static void forward_rows(const Op *op, int64_t first, int64_t end) {
    if (!is_usual(&op->norm.norm, op->norm.out))
        forward_as((Form){0}, op, first, end);
    else if (op->norm.norm.x.type == TYPE_BF16)
        forward_as((Form){true, TYPE_BF16}, op, first, end);
    else
        forward_as((Form){true, TYPE_F32}, op, first, end);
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

// One run of a row, and the part's sums.
typedef struct {
    Row weight, x, d_out, d_x, d_weight, d_bias;
} Run;

ALWAYS_INLINE void run_backward(Form form, const NormBackwardArgs *args, Run run) {
    const Normalisation *norm = &args->norm;
    int64_t width = run.x.size;
    Moments moments = measure(form, norm, run.x);
    Floats gradients = {0};
    Floats products = {0};
    for (int64_t col = 0; col < width; col += LANES) {
        Floats unit = (row_load(run.x, col) - moments.mean) * moments.inverse_deviation;
        Floats incoming = row_load(run.d_out, col);
        Floats gradient = incoming * (row_load(run.weight, col) + norm->weight_offset);
        gradients += gradient;
        products += gradient * unit;
        if (run.d_weight.data != NULL)
            row_update(run.d_weight, col, incoming * unit, true);
        if (run.d_bias.data != NULL)
            row_update(run.d_bias, col, incoming, true);
    }
    float mean_gradient = !form.usual && norm->centred ? floats_sum(gradients) / (float)width : 0;
    float mean_product = floats_sum(products) / (float)width;
    for (int64_t col = 0; col < width; col += LANES) {
        Floats unit = (row_load(run.x, col) - moments.mean) * moments.inverse_deviation;
        Floats gradient =
            row_load(run.d_out, col) * (row_load(run.weight, col) + norm->weight_offset);
        row_update(run.d_x, col,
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

ALWAYS_INLINE void backward_as(Form form, const BackwardJob *job, int64_t part) {
    const NormBackwardArgs args = *job->args;
    int64_t width = args.norm.weight.cols;
    Matrix x = matrix_of(args.norm.x);
    Matrix d_out = matrix_of(args.d_out);
    Matrix d_x = matrix_of(args.d_x);
    Run run = {weight_of(form, &args.norm),
               .d_weight = row_usually(form.usual, TYPE_F32, start_sum(job, args.d_weight, part)),
               .d_bias = form.usual ? (Row){0} : start_sum(job, args.d_bias, job->parts + part)};
    int64_t end = (part + 1) * x.rows / job->parts;
    for (int64_t row = part * x.rows / job->parts; row < end; row++)
        for (int64_t col = 0; col < x.cols; col += width) {
            run.x = row_part(row_usually(form.usual, form.type, row_in(x, row)), col, width);
            run.d_out =
                row_part(row_usually(form.usual, TYPE_BF16, row_in(d_out, row)), col, width);
            run.d_x = row_part(row_usually(form.usual, form.type, row_in(d_x, row)), col, width);
            run_backward(form, &args, run);
        }
}

static void backward_part(const void *data, int64_t part, char *room) {
    (void)room;
    const BackwardJob *job = data;
    const NormBackwardArgs *args = job->args;
    if (!is_usual(&args->norm, args->d_out) || args->d_x.type != args->norm.x.type ||
        tensor_exists(args->d_bias))
        backward_as((Form){0}, job, part);
    else if (args->d_x.type == TYPE_BF16)
        backward_as((Form){true, TYPE_BF16}, job, part);
    else
        backward_as((Form){true, TYPE_F32}, job, part);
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
