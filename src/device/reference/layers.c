// Reference kernels for normalisation, rotation, activations and dropout.
#include "device/reference/dropout.h"
#include "device/reference/kernels.h"

#include <math.h>

// One run of columns that is normalised by itself.
typedef struct {
    int64_t row, first;
    double mean, inverse_deviation;
} NormRun;

static NormRun measure_run(const Normalisation *norm, int64_t row, int64_t first) {
    int64_t width = norm->weight.cols;
    double mean = 0;
    double variance = 0;
    for (int64_t j = 0; norm->centred && j < width; j++)
        mean += host_get(norm->x, row, first + j) / (double)width;
    for (int64_t j = 0; j < width; j++)
        variance += pow(host_get(norm->x, row, first + j) - mean, 2) / (double)width;
    return (NormRun){row, first, mean, 1 / sqrt(variance + norm->epsilon)};
}

static double normalised(const Normalisation *norm, NormRun run, int64_t j) {
    return (host_get(norm->x, run.row, run.first + j) - run.mean) * run.inverse_deviation;
}

static double gain(const Normalisation *norm, int64_t j) {
    return host_get(norm->weight, 0, j) + norm->weight_offset;
}

static void norm_forward(const KernelContext *context, const Op *op) {
    (void)context;
    const Normalisation *norm = &op->norm.norm;
    for (int64_t row = 0; row < norm->x.rows; row++)
        for (int64_t first = 0; first < norm->x.cols; first += norm->weight.cols) {
            NormRun run = measure_run(norm, row, first);
            for (int64_t j = 0; j < norm->weight.cols; j++) {
                double bias = tensor_exists(norm->bias) ? host_get(norm->bias, 0, j) : 0;
                host_set(op->norm.out, row, first + j,
                         gain(norm, j) * normalised(norm, run, j) + bias);
            }
        }
}

static void add_to(Tensor tensor, int64_t col, double value) {
    if (tensor_exists(tensor))
        host_set(tensor, 0, col, host_get(tensor, 0, col) + value);
}

static void norm_run_backward(const NormBackwardArgs *args, NormRun run) {
    const Normalisation *norm = &args->norm;
    int64_t width = norm->weight.cols;
    double mean_gradient = 0;
    double mean_product = 0;
    for (int64_t j = 0; j < width; j++) {
        double gradient = host_get(args->d_out, run.row, run.first + j) * gain(norm, j);
        mean_gradient += norm->centred ? gradient / (double)width : 0;
        mean_product += gradient * normalised(norm, run, j) / (double)width;
    }
    for (int64_t j = 0; j < width; j++) {
        double d_out = host_get(args->d_out, run.row, run.first + j);
        double unit = normalised(norm, run, j);
        add_to(args->d_weight, j, d_out * unit);
        add_to(args->d_bias, j, d_out);
        double d_x =
            (d_out * gain(norm, j) - mean_gradient - unit * mean_product) * run.inverse_deviation;
        if (args->accumulate)
            d_x += host_get(args->d_x, run.row, run.first + j);
        host_set(args->d_x, run.row, run.first + j, d_x);
    }
}

static void norm_backward(const KernelContext *context, const Op *op) {
    (void)context;
    const Normalisation *norm = &op->norm_backward.norm;
    for (int64_t row = 0; row < norm->x.rows; row++)
        for (int64_t first = 0; first < norm->x.cols; first += norm->weight.cols)
            norm_run_backward(&op->norm_backward, measure_run(norm, row, first));
}

static void rotate(const KernelContext *context, const Op *op) {
    (void)context;
    const RotateArgs *args = &op->rotate;
    int64_t half = args->table.cols / 2;
    for (int64_t row = 0; row < args->x.rows; row++) {
        int64_t position = host_index(args->positions, row);
        INVARIANT(position >= 0 && position < args->table.rows);
        for (int64_t head = 0; head < args->x.cols; head += args->head_size)
            for (int64_t j = 0; j < half; j++) {
                double cosine = host_get(args->table, position, j);
                double sine = host_get(args->table, position, half + j) * (args->inverse ? -1 : 1);
                double first = host_get(args->x, row, head + j);
                double second = host_get(args->x, row, head + half + j);
                host_set(args->x, row, head + j, first * cosine - second * sine);
                host_set(args->x, row, head + half + j, second * cosine + first * sine);
            }
    }
}

typedef struct {
    double value, slope;
} Activated;

static Activated activated(Activation function, double x) {
    if (function == ACTIVATION_GELU_TANH) {
        double rate = sqrt(2 / M_PI);
        double curve = tanh(rate * (x + 0.044715 * x * x * x));
        double curve_slope = (1 - curve * curve) * rate * (1 + 3 * 0.044715 * x * x);
        return (Activated){x * (1 + curve) / 2, (1 + curve + x * curve_slope) / 2};
    }
    double sigmoid = 1 / (1 + exp(-x));
    if (function == ACTIVATION_SIGMOID)
        return (Activated){sigmoid, sigmoid * (1 - sigmoid)};
    return (Activated){x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid)};
}

static void activate(const KernelContext *context, const Op *op) {
    (void)context;
    const ActivateArgs *args = &op->activate;
    for (int64_t row = 0; row < args->x.rows; row++)
        for (int64_t col = 0; col < args->x.cols; col++) {
            double factor = tensor_exists(args->factor) ? host_get(args->factor, row, col) : 1;
            Activated result = activated(args->function, host_get(args->x, row, col));
            host_set(args->out, row, col, result.value * factor);
        }
}

static void activate_backward(const KernelContext *context, const Op *op) {
    (void)context;
    const ActivateBackwardArgs *args = &op->activate_backward;
    for (int64_t row = 0; row < args->x.rows; row++)
        for (int64_t col = 0; col < args->x.cols; col++) {
            double factor = tensor_exists(args->factor) ? host_get(args->factor, row, col) : 1;
            double d_out = host_get(args->d_out, row, col);
            Activated result = activated(args->function, host_get(args->x, row, col));
            host_set(args->d_x, row, col, d_out * factor * result.slope);
            if (tensor_exists(args->factor))
                host_set(args->d_factor, row, col, d_out * result.value);
        }
}

static void dropout(const KernelContext *context, const Op *op) {
    (void)context;
    const DropoutArgs *args = &op->dropout;
    for (int64_t row = 0; row < args->x.rows; row++) {
        uint64_t row_key = dropout_row_key(args->key, host_index(args->sample_keys, row),
                                           host_index(args->positions, row));
        for (int64_t col = 0; col < args->x.cols; col++) {
            bool keep = dropout_bits(row_key, args->first_col + col) >=
                        dropout_threshold(args->probability);
            double before = args->accumulate ? host_get(args->out, row, col) : 0;
            host_set(args->out, row, col,
                     before + host_get(args->x, row, col) * keep / (1.0 - args->probability));
        }
    }
}

void reference_add_layers(Kernel *kernels) {
    kernels[OP_NORM].run = norm_forward;
    kernels[OP_NORM_BACKWARD].run = norm_backward;
    kernels[OP_ROTATE].run = rotate;
    kernels[OP_ACTIVATE].run = activate;
    kernels[OP_ACTIVATE_BACKWARD].run = activate_backward;
    kernels[OP_DROPOUT].run = dropout;
}
