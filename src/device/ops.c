// Each operation's name and cost.
#include "device/ops.h"

const char *op_name(OpKind kind) {
    static const char *const names[OP_KINDS] = {
        [OP_UPLOAD] = "upload",
        [OP_DOWNLOAD] = "download",
        [OP_ZERO] = "zero",
        [OP_ADD] = "add",
        [OP_MATMUL] = "matmul",
        [OP_GATHER_ROWS] = "gather_rows",
        [OP_SCATTER_ROWS] = "scatter_rows",
        [OP_SUM_ROWS] = "sum_rows",
        [OP_SUM_SQUARES] = "sum_squares",
        [OP_NORM] = "norm",
        [OP_NORM_BACKWARD] = "norm_backward",
        [OP_ROTATE] = "rotate",
        [OP_ATTENTION] = "attention",
        [OP_ATTENTION_BACKWARD] = "attention_backward",
        [OP_ACTIVATE] = "activate",
        [OP_ACTIVATE_BACKWARD] = "activate_backward",
        [OP_DROPOUT] = "dropout",
        [OP_SCALE_ROWS] = "scale_rows",
        [OP_DOT_ROWS] = "dot_rows",
        [OP_ROUTE] = "route",
        [OP_ROUTE_BACKWARD] = "route_backward",
        [OP_CONVOLVE] = "convolve",
        [OP_CONVOLVE_TAPS] = "convolve_taps",
        [OP_DELTA_GATES] = "delta_gates",
        [OP_DELTA_GATES_BACKWARD] = "delta_gates_backward",
        [OP_DELTA_RULE] = "delta_rule",
        [OP_DELTA_RULE_BACKWARD] = "delta_rule_backward",
        [OP_CROSS_ENTROPY] = "cross_entropy",
        [OP_SUMMARISE_LOGITS] = "summarise_logits",
        [OP_ADAMW] = "adamw",
        [OP_DISTILL] = "distill",
        [OP_DEQUANTISE] = "dequantise",
    };
    return names[kind];
}

static double bytes(Tensor tensor) {
    return (double)tensor_bytes(tensor);
}

// Work that is bound by memory: its arithmetic isn't counted.
static OpCost traffic(double total) {
    return (OpCost){.bytes = total};
}

Tensor matmul_term_columns(const MatmulArgs *args, const MatmulTerm *term) {
    int64_t groups = tensor_exists(args->group_starts) ? args->group_starts.rows - 1 : 1;
    return tensor_cols(args->c, term->first_col,
                       term->b_transposed ? term->b.rows / groups : term->b.cols);
}

static OpCost matmul_cost(const MatmulArgs *args) {
    int64_t outputs = args->a_transposed ? args->b.cols : args->c.cols;
    OpCost cost = {2 * (double)tensor_count(args->a) * (double)outputs,
                   bytes(args->a) + bytes(args->b) + bytes(args->c) * (1 + args->accumulate)};
    for (const MatmulTerm *term = args->terms; term < args->terms + args->term_count; term++) {
        cost.flops +=
            2 * (double)tensor_count(term->a) * (double)matmul_term_columns(args, term).cols;
        cost.bytes += bytes(term->a) + bytes(term->b);
    }
    return cost;
}

// As the sequential rule counts: each token reads, writes and queries the state.
static OpCost delta_rule_cost(const DeltaRuleArgs *args, double passes) {
    return (OpCost){passes * 6 * (double)tensor_count(args->v) * (double)args->key_size,
                    passes * 2 * (bytes(args->q) + bytes(args->v))};
}

// What only some models and objectives need.
static OpCost special_cost(const Op *op) {
    switch (op->kind) {
    case OP_SCALE_ROWS:
        return traffic(bytes(op->scale_rows.x) + bytes(op->scale_rows.out));
    case OP_DOT_ROWS:
        return traffic(bytes(op->dot_rows.a) + bytes(op->dot_rows.b));
    case OP_ROUTE:
        return traffic(2 * bytes(op->route.probabilities));
    case OP_ROUTE_BACKWARD:
        return traffic(bytes(op->route_backward.forward.probabilities) +
                       bytes(op->route_backward.d_logits));
    case OP_CONVOLVE:
        return traffic(bytes(op->convolve.x) + bytes(op->convolve.out));
    case OP_CONVOLVE_TAPS:
        return traffic(bytes(op->convolve_taps.x) + bytes(op->convolve_taps.d_out));
    case OP_DELTA_GATES:
        return traffic(2 * bytes(op->delta_gates.gates));
    case OP_DELTA_GATES_BACKWARD:
        return traffic(3 * bytes(op->delta_gates_backward.d_gates));
    case OP_DISTILL:
        return traffic(2 * bytes(op->distill.logits) + bytes(op->distill.d_logits));
    case OP_DEQUANTISE:
        return traffic(bytes(op->dequantise.out) + bytes(op->dequantise.blocks));
    case OP_DELTA_RULE:
        return delta_rule_cost(&op->delta_rule, 1);
    case OP_DELTA_RULE_BACKWARD:
        return delta_rule_cost(&op->delta_rule_backward.forward, 2);
    default:
        return (OpCost){0};
    }
}

// Takes every sample to be the longest, since the boundaries are on the device.
static OpCost attention_cost(const AttentionArgs *args, double products, double passes) {
    double keys = (double)args->past + (double)(args->longest + 1) / 2;
    return (OpCost){2 * products * (double)tensor_count(args->q) * keys,
                    passes * 2 * (bytes(args->q) + bytes(args->k))};
}

OpCost op_cost(const Op *op) {
    switch (op->kind) {
    case OP_UPLOAD:
        return traffic(bytes(op->upload.to));
    case OP_DOWNLOAD:
        return traffic(bytes(op->download.from));
    case OP_ZERO:
        return traffic(bytes(op->zero.out));
    case OP_ADD:
        return traffic(bytes(op->add.out) + bytes(op->add.x) + bytes(op->add.addend));
    case OP_MATMUL:
        return matmul_cost(&op->matmul);
    case OP_GATHER_ROWS:
        return traffic(bytes(op->gather_rows.out) *
                       (double)(1 + op->gather_rows.indices.cols + op->gather_rows.accumulate));
    case OP_SCATTER_ROWS:
        return traffic(3 * bytes(op->scatter_rows.x));
    case OP_SUM_ROWS:
        return traffic(bytes(op->sum_rows.x));
    case OP_SUM_SQUARES:
        return traffic(bytes(op->sum_squares.x));
    case OP_NORM:
        return traffic(bytes(op->norm.norm.x) + bytes(op->norm.out));
    case OP_NORM_BACKWARD:
        return traffic(bytes(op->norm_backward.norm.x) + bytes(op->norm_backward.d_out) +
                       bytes(op->norm_backward.d_x) * (1 + op->norm_backward.accumulate));
    case OP_ROTATE:
        return traffic(2 * bytes(op->rotate.x));
    case OP_ATTENTION:
        return attention_cost(&op->attention, 2, 1);
    case OP_ATTENTION_BACKWARD:
        return attention_cost(&op->attention_backward.forward, 5, 2);
    case OP_ACTIVATE:
        return traffic(2 * bytes(op->activate.x) + bytes(op->activate.factor));
    case OP_ACTIVATE_BACKWARD:
        return traffic(3 * bytes(op->activate_backward.x) +
                       2 * bytes(op->activate_backward.factor));
    case OP_DROPOUT:
        return traffic(bytes(op->dropout.x) +
                       bytes(op->dropout.out) * (1 + op->dropout.accumulate));
    case OP_CROSS_ENTROPY:
        return traffic(bytes(op->cross_entropy.logits) + bytes(op->cross_entropy.d_logits));
    case OP_SUMMARISE_LOGITS:
        return traffic(bytes(op->summarise_logits.logits));
    case OP_ADAMW:
        return traffic(8 * bytes(op->adamw.weights) + bytes(op->adamw.rounded));
    default:
        return special_cost(op);
    }
}
