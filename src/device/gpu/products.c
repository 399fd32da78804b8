// The operations that are made of matrix products: those themselves, attention and the delta rule.
#include "device/gpu/gpu.h"

// The library has no bias, so that goes into c first.
static bool multiply_by_library(Job *job, MatmulArgs *args) {
    Gpu *gpu = job->gpu;
    if (!job->context || !gpu->uses_library || tensor_exists(args->group_starts) ||
        tensor_count(args->a) == 0 || tensor_count(args->c) == 0)
        return false;
    if (tensor_exists(args->bias)) {
        Tensor each_row = args->bias;
        each_row.rows = args->c.rows;
        each_row.stride = 0;
        gpu_add(job, (AddArgs){args->c, each_row, args->accumulate ? args->c : (Tensor){0}});
        args->bias = (Tensor){0};
        args->accumulate = true;
    }
    return gpu->driver->multiply(gpu->context, args, job->context->error);
}

// Of piece_in_slot in kernels/views.cl.
static int64_t count_slots(int64_t rows, Tensor starts, int64_t size) {
    return rows > 0 ? rows / size + starts.rows - 1 : 0;
}

static void matmul(Job *job, const Op *op) {
    MatmulArgs args = op->matmul;
    if (multiply_by_library(job, &args))
        return;
    Groups groups = {size_divide_up(args.c.rows, MATMUL_SIDE),
                     size_divide_up(args.c.cols, MATMUL_SIDE), 1};
    if (tensor_exists(args.group_starts) && args.a_transposed) {
        groups.x = size_divide_up(args.a.cols, MATMUL_SIDE);
        groups.z = args.group_starts.rows - 1;
    } else if (tensor_exists(args.group_starts)) {
        groups.x = count_slots(args.c.rows, args.group_starts, MATMUL_SIDE);
    }
    LAUNCH(job, program_matmul(&job->gpu->info, job->gpu->tile_mode, args.a.type), "matmul", groups,
           T(args.c), T(args.a), T(args.b), T(args.bias), T(args.group_starts),
           I(args.a_transposed), I(args.b_transposed), I(args.accumulate), F(args.scale));
}

static void launch_attention(Job *job, const AttentionBackwardArgs *args, Tensor expected,
                             int role) {
    const AttentionArgs *forward = &args->forward;
    const GpuInfo *info = &job->gpu->info;
    Program program =
        program_attention(info, job->gpu->tile_mode, forward->q.type, forward->head_size, role);
    Tensor out = role == FOR_OUT ? forward->out : role == FOR_D_Q ? args->d_q : args->d_k;
    Groups groups = {size_divide_up(out.rows, program.threads / info->width * TILE),
                     out.cols / forward->head_size, 1};
    LAUNCH(job, program, "attention", groups, T(forward->q), T(forward->k), T(forward->v),
           T(args->d_out), T(forward->log_sums), T(expected), T(forward->sample_starts),
           T(forward->families), T(out), T(args->d_v), I(forward->head_size), I(forward->past),
           F(forward->scale));
}

static void attention(Job *job, const Op *op) {
    launch_attention(job, &(AttentionBackwardArgs){op->attention}, (Tensor){0}, FOR_OUT);
}

static void attention_backward(Job *job, const Op *op) {
    const AttentionBackwardArgs *args = &op->attention_backward;
    const AttentionArgs *forward = &args->forward;
    Tensor expected =
        job_take(job, TYPE_F32, forward->q.rows, forward->q.cols / forward->head_size);
    gpu_dot_runs(job, expected, args->d_out, forward->out, forward->head_size);
    launch_attention(job, args, expected, FOR_D_Q);
    if (attention_joins_keys(&job->gpu->info, forward->head_size)) {
        launch_attention(job, args, expected, FOR_D_K | FOR_D_V);
    } else {
        launch_attention(job, args, expected, FOR_D_K);
        launch_attention(job, args, expected, FOR_D_V);
    }
}

typedef struct {
    Program program;
    int64_t heads, key_heads, values, slots;
    Groups in_turn; // for the kernels that walk a sample's chunks
    Tensor squares;
    Tensor shared; // the state that each prefix ends in
} DeltaPlan;

static Tensor take_states(Job *job, const DeltaPlan *plan, const DeltaRuleArgs *args) {
    return job_take(job, TYPE_F32,
                    size_divide_up(args->v.rows, DELTA_CHUNK) * plan->heads * args->key_size,
                    plan->values);
}

static DeltaPlan solve_chunks(Job *job, const DeltaRuleArgs *args) {
    int64_t heads = args->gates.cols / 2;
    DeltaPlan plan = {program_delta_rule(&job->gpu->info, args->key_size), heads,
                      args->k.cols / args->key_size, args->v.cols / heads,
                      count_slots(args->v.rows, args->sample_starts, DELTA_CHUNK)};
    plan.in_turn =
        (Groups){args->sample_starts.rows - 1, heads, size_divide_up(plan.values, DELTA_CHUNK)};
    plan.squares = job_take(job, TYPE_F32, args->v.rows, heads * DELTA_SQUARE_COLS);
    if (tensor_exists(args->families))
        plan.shared = take_states(job, &plan, args);
    LAUNCH(job, plan.program, "delta_squares", ((Groups){plan.slots, heads, 1}), T(args->q),
           T(args->k), T(args->v), T(args->gates), T(args->sample_starts), T(plan.squares),
           I(args->key_size));
    return plan;
}

// What the backward pass wants of the forward pass.
typedef struct {
    Tensor states, missed, changes;
} DeltaTrace;

static void walk_forward(Job *job, const DeltaPlan *plan, const DeltaRuleArgs *args,
                         DeltaTrace trace) {
    LAUNCH(job, plan->program, "delta_forward", plan->in_turn, T(args->q), T(args->k), T(args->v),
           T(args->gates), T(args->sample_starts), T(args->families), T(plan->shared),
           T(plan->squares), T(args->out), T(args->memory), T(trace.states), T(trace.missed),
           T(trace.changes), I(args->key_size));
}

static void delta_rule(Job *job, const Op *op) {
    DeltaPlan plan = solve_chunks(job, &op->delta_rule);
    walk_forward(job, &plan, &op->delta_rule, (DeltaTrace){0});
}

static void delta_rule_backward(Job *job, const Op *op) {
    const DeltaRuleBackwardArgs *args = &op->delta_rule_backward;
    DeltaRuleArgs forward = args->forward;
    forward.out = (Tensor){0};
    DeltaPlan plan = solve_chunks(job, &forward);
    int64_t tokens = forward.v.rows;
    DeltaTrace trace = {take_states(job, &plan, &forward)};
    trace.missed = job_take(job, TYPE_F32, tokens, forward.v.cols);
    trace.changes = job_take(job, TYPE_F32, tokens, forward.v.cols);
    Tensor d_states = take_states(job, &plan, &forward);
    Tensor d_shared = tensor_exists(plan.shared) ? take_states(job, &plan, &forward) : (Tensor){0};
    Tensor d_work = job_take(job, TYPE_F32, tokens, forward.v.cols);
    walk_forward(job, &plan, &forward, trace);
    LAUNCH(job, plan.program, "delta_backward", plan.in_turn, T(forward.q), T(forward.k),
           T(args->d_out), T(forward.gates), T(forward.sample_starts), T(forward.families),
           T(d_shared), T(plan.squares), T(args->d_v), T(d_states), T(d_work), I(forward.key_size));
    for (int64_t member = 0; member < plan.heads / plan.key_heads; member++)
        LAUNCH(job, plan.program, "delta_keys_backward", ((Groups){plan.slots, plan.key_heads, 1}),
               T(forward.q), T(forward.k), T(args->d_out), T(forward.gates),
               T(forward.sample_starts), T(forward.families), T(plan.shared), T(d_shared),
               T(plan.squares), T(trace.states), T(d_states), T(trace.missed), T(trace.changes),
               T(d_work), T(args->d_q), T(args->d_k), T(args->d_gates), I(forward.key_size),
               I(member));
}

void gpu_add_products(GpuOperation **operations) {
    operations[OP_MATMUL] = matmul;
    operations[OP_ATTENTION] = attention;
    operations[OP_ATTENTION_BACKWARD] = attention_backward;
    operations[OP_DELTA_RULE] = delta_rule;
    operations[OP_DELTA_RULE_BACKWARD] = delta_rule_backward;
}
