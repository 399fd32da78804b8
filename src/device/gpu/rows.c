// The operations that kernels/rows.cl and kernels/routing.cl serve.
#include "device/gpu/gpu.h"

enum { MOST_SUMMING_GROUPS = 1024, ELEMENTS_A_THREAD = 8 };

typedef struct {
    int64_t size;
    Groups groups;
} Teams;

static Teams teams_for(int64_t rows, int64_t width) {
    int64_t threads = program_plain(FILE_ROWS).threads;
    int64_t size = 1;
    while (size < threads && size * ELEMENTS_A_THREAD < width)
        size *= 2;
    return (Teams){size, {size_divide_up(rows * size, threads), 1, 1}};
}

// A kernel's last argument is the size of its teams.
#define IN_TEAMS(file, teams, name, ...)                                                           \
    LAUNCH(job, program_plain(file), name, (teams).groups, __VA_ARGS__, I((teams).size))
#define IN_GROUPS(file, count, name, ...)                                                          \
    LAUNCH(job, program_plain(file), name, ((Groups){count, 1, 1}), __VA_ARGS__)

static int64_t count_runs(const Normalisation *norm) {
    return tensor_count(norm->x) / norm->weight.cols;
}

static void launch_norm(Job *job, const Normalisation *norm, Tensor out, Tensor measures) {
    IN_TEAMS(FILE_ROWS, teams_for(count_runs(norm), norm->weight.cols), "norm_forward", T(norm->x),
             T(norm->weight), T(norm->bias), T(out), T(measures), F(norm->epsilon),
             F(norm->weight_offset), I(norm->centred));
}

static void norm_forward(Job *job, const Op *op) {
    launch_norm(job, &op->norm.norm, op->norm.out, (Tensor){0});
}

static void add_norm_gradients(Job *job, const NormBackwardArgs *args) {
    const Normalisation *norm = &args->norm;
    Tensor measures = job_take(job, TYPE_F32, count_runs(norm), 2);
    Tensor weight_sums = gpu_take_partial_sums(job, measures.rows, norm->weight.cols);
    Tensor bias_sums = gpu_take_partial_sums(job, measures.rows, norm->weight.cols);
    launch_norm(job, norm, (Tensor){0}, measures);
    LAUNCH(job, program_plain(FILE_ELEMENTWISE), "norm_gradients",
           gpu_groups_for_quads(weight_sums), T(weight_sums), T(bias_sums), T(norm->x),
           T(args->d_out), T(measures));
    if (tensor_exists(args->d_weight))
        gpu_sum_rows(job, args->d_weight, weight_sums);
    if (tensor_exists(args->d_bias))
        gpu_sum_rows(job, args->d_bias, bias_sums);
}

static void norm_backward(Job *job, const Op *op) {
    const NormBackwardArgs *args = &op->norm_backward;
    const Normalisation *norm = &args->norm;
    if (tensor_exists(args->d_weight) || tensor_exists(args->d_bias))
        add_norm_gradients(job, args); // first, since d_x may replace d_out
    IN_TEAMS(FILE_ROWS, teams_for(count_runs(norm), norm->weight.cols), "norm_backward", T(norm->x),
             T(norm->weight), T(args->d_out), T(args->d_x), F(norm->epsilon),
             F(norm->weight_offset), I(norm->centred), I(args->accumulate));
}

void gpu_dot_runs(Job *job, Tensor out, Tensor a, Tensor b, int64_t width) {
    IN_TEAMS(FILE_ROWS, teams_for(tensor_count(out), width), "dot_runs", T(as_row(out)), T(a), T(b),
             I(width));
}

static void dot_rows(Job *job, const Op *op) {
    gpu_dot_runs(job, op->dot_rows.out, op->dot_rows.a, op->dot_rows.b, op->dot_rows.a.cols);
}

static void sum_squares(Job *job, const Op *op) {
    Tensor x = as_row(op->sum_squares.x);
    Tensor sums =
        job_take(job, TYPE_F32, 1, size_min(gpu_groups_for_quads(x).x, MOST_SUMMING_GROUPS));
    IN_GROUPS(FILE_ROWS, sums.cols, "sum_elements", T(sums), T(x), I(true), I(false));
    IN_GROUPS(FILE_ROWS, 1, "sum_elements", T(op->sum_squares.total), T(sums), I(false), I(true));
}

Tensor gpu_chain_rows(Job *job, Tensor indices) {
    Tensor chains = job_take(job, TYPE_I32, tensor_count(indices), 2);
    IN_TEAMS(FILE_ROWS, teams_for(chains.rows, chains.rows), "chain_rows", T(chains), T(indices));
    return chains;
}

static void summarise_logits(Job *job, const Op *op) {
    const SummariseLogitsArgs *args = &op->summarise_logits;
    IN_GROUPS(FILE_ROWS, args->logits.rows, "summarise_logits", T(args->summary), T(args->logits),
              T(args->targets), I(args->first_class),
              F(args->temperature > 0 ? 1 / args->temperature : 1));
}

static void distill(Job *job, const Op *op) {
    const DistillArgs *args = &op->distill;
    IN_GROUPS(FILE_ROWS, args->logits.rows, "distill", T(args->logits), T(args->teacher_logits),
              T(args->targets), T(args->weights), T(args->losses), T(args->divergences),
              T(args->d_logits), T(args->summaries[0]), T(args->summaries[1]),
              T(args->summaries[2]), I(args->first_class), F(args->alpha), F(args->temperature));
}

static void cross_entropy(Job *job, const Op *op) {
    const CrossEntropyArgs *args = &op->cross_entropy;
    IN_GROUPS(FILE_ROWS, args->logits.rows, "cross_entropy", T(args->logits), T(args->targets),
              T(args->weights), T(args->losses), T(args->d_logits), T(args->summaries),
              I(args->first_class));
}

static void route(Job *job, const Op *op) {
    const RouteArgs *args = &op->route;
    int64_t tokens = args->probabilities.rows;
    int64_t experts = args->probabilities.cols;
    Teams by_token = teams_for(tokens, experts);
    Teams by_share = teams_for(tensor_count(args->shares),
                               tensor_count(args->chosen) / size_max(args->shares.rows, 1));
    IN_TEAMS(FILE_ROUTING, by_token, "choose_experts", T(args->probabilities), T(args->chosen));
    IN_GROUPS(FILE_ROUTING, experts, "place_assignments", T(args->probabilities), T(args->chosen),
              T(args->places), T(args->sources), T(args->weights), T(args->group_starts),
              T(args->statistics), I(args->normalises));
    IN_TEAMS(FILE_ROUTING, by_share, "find_shares", T(args->shares), T(args->chosen),
             T(args->sample_starts));
    if (!tensor_exists(args->statistics))
        return;
    Tensor losses = job_take(job, TYPE_F32, 1, tokens);
    IN_TEAMS(FILE_ROUTING, by_token, "balance_losses", T(losses), T(args->probabilities),
             T(args->shares), T(args->sample_starts));
    IN_GROUPS(FILE_ROWS, 1, "sum_elements", T(tensor_cols(args->statistics, experts, 1)), T(losses),
              I(false), I(false));
}

static void route_backward(Job *job, const Op *op) {
    const RouteBackwardArgs *args = &op->route_backward;
    const RouteArgs *forward = &args->forward;
    IN_TEAMS(FILE_ROUTING, teams_for(args->d_logits.rows, args->d_logits.cols), "route_backward",
             T(forward->probabilities), T(forward->sample_starts), T(forward->chosen),
             T(forward->places), T(forward->weights), T(forward->shares), T(args->d_weights),
             T(args->d_logits), I(forward->normalises), F(args->balance_weight));
}

void gpu_add_rows(GpuOperation **operations) {
    operations[OP_NORM] = norm_forward;
    operations[OP_NORM_BACKWARD] = norm_backward;
    operations[OP_DOT_ROWS] = dot_rows;
    operations[OP_SUM_SQUARES] = sum_squares;
    operations[OP_SUMMARISE_LOGITS] = summarise_logits;
    operations[OP_CROSS_ENTROPY] = cross_entropy;
    operations[OP_DISTILL] = distill;
    operations[OP_ROUTE] = route;
    operations[OP_ROUTE_BACKWARD] = route_backward;
}
