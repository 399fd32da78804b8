// The delta rule's gates. Their rows are too short for vectors, so these only use the threads.
#include "device/cpu/cpu.h"

#include <math.h>

enum { GATE_WORK = 64 }; // an exponential, in elements of a plain pass

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static float biased_input(const DeltaGatesArgs *args, int64_t row, int64_t head) {
    return (float)(host_get(args->a, row, head) + host_get(args->biases, 0, head));
}

static float rate_of(const DeltaGatesArgs *args, int64_t head) {
    return expf((float)host_get(args->log_rates, 0, head));
}

static void forward_rows(const Op *op, int64_t first, int64_t end) {
    const DeltaGatesArgs *args = &op->delta_gates;
    for (int64_t head = 0; head < args->a.cols; head++) {
        float rate = rate_of(args, head);
        for (int64_t row = first; row < end; row++) {
            float *gates = host_at(args->gates, row, 0);
            float x = biased_input(args, row, head);
            gates[head] = -rate * (x > 30 ? x : log1pf(expf(x)));
            gates[args->a.cols + head] = sigmoid((float)host_get(args->b, row, head));
        }
    }
}

static void forward(const KernelContext *context, const Op *op) {
    Tensor a = op->delta_gates.a;
    cpu_run_rows(context, op, a.rows, GATE_WORK * a.cols, forward_rows);
}

static float d_input(const DeltaGatesBackwardArgs *args, float rate, int64_t row, int64_t head) {
    return -rate * (float)host_get(args->d_gates, row, head) *
           sigmoid(biased_input(&args->forward, row, head));
}

static void sum_heads(const Op *op, int64_t first, int64_t end) {
    const DeltaGatesBackwardArgs *args = &op->delta_gates_backward;
    for (int64_t head = first; head < end; head++) {
        float rate = rate_of(&args->forward, head);
        double sums[2] = {0};
        for (int64_t row = 0; row < args->d_gates.rows; row++) {
            sums[0] +=
                host_get(args->d_gates, row, head) * host_get(args->forward.gates, row, head);
            sums[1] += d_input(args, rate, row, head);
        }
        for (int i = 0; i < 2; i++) {
            Tensor total = i == 0 ? args->d_log_rates : args->d_biases;
            if (tensor_exists(total))
                host_set(total, 0, head, host_get(total, 0, head) + sums[i]);
        }
    }
}

static void backward_rows(const Op *op, int64_t first, int64_t end) {
    const DeltaGatesBackwardArgs *args = &op->delta_gates_backward;
    int64_t heads = args->forward.a.cols;
    for (int64_t head = 0; head < heads; head++) {
        float rate = rate_of(&args->forward, head);
        for (int64_t row = first; row < end; row++) {
            double strength = host_get(args->forward.gates, row, heads + head);
            host_set(args->d_a, row, head, d_input(args, rate, row, head));
            host_set(args->d_b, row, head,
                     host_get(args->d_gates, row, heads + head) * strength * (1 - strength));
        }
    }
}

// The sums go first, since d_a may overwrite a.
static void backward(const KernelContext *context, const Op *op) {
    const DeltaGatesBackwardArgs *args = &op->delta_gates_backward;
    Tensor a = args->forward.a;
    if (tensor_exists(args->d_log_rates) || tensor_exists(args->d_biases))
        cpu_run_rows(context, op, a.cols, GATE_WORK * a.rows, sum_heads);
    cpu_run_rows(context, op, a.rows, GATE_WORK * a.cols, backward_rows);
}

void cpu_add_delta_gates(Kernel *kernels) {
    kernels[OP_DELTA_GATES] = (Kernel){.run = forward};
    kernels[OP_DELTA_GATES_BACKWARD] = (Kernel){.run = backward};
}
