// The delta rule's backward pass. A task finds the state before each chunk of a sample again, and
// then takes the chunks from the last to the first. It owns all value heads of one key head, so
// that d_q and d_k have one writer.
#include "device/cpu/vector/delta_rule.h"

typedef struct {
    DeltaHeads heads;
    const DeltaRuleBackwardArgs *args;
} Job;

// A chunk's gradients, named after what they are the gradient of.
typedef struct {
    Matrix scores, d_scores, d_overlaps, symmetric; // [tokens, tokens]
    Matrix d_out, d_changes, d_missed;              // [tokens, values]
    Matrix d_q, d_k;                                // [tokens, keys]
    char *flipped;                                  // room for the state's transpose
    float d_sums[CHUNK], d_strengths[CHUNK];
} Gradients;

static Gradients carve_gradients(const Chunk *chunk, CpuCarver *carver) {
    Gradients d = {0};
    d.scores = chunk_carve_rows(chunk, carver, SQUARE);
    d.d_scores = chunk_carve_rows(chunk, carver, SQUARE);
    d.d_overlaps = chunk_carve_rows(chunk, carver, SQUARE);
    d.symmetric = chunk_carve_rows(chunk, carver, SQUARE);
    d.d_out = chunk_carve_rows(chunk, carver, chunk->heads->values);
    d.d_changes = chunk_carve_rows(chunk, carver, chunk->heads->values);
    d.d_missed = chunk_carve_rows(chunk, carver, chunk->heads->values);
    d.d_q = chunk_carve_rows(chunk, carver, chunk->heads->keys);
    d.d_k = chunk_carve_rows(chunk, carver, chunk->heads->keys);
    d.flipped = cpu_carve(carver, tile_room(chunk->heads->values, chunk->heads->keys, TYPE_F32));
    return d;
}

// The state's gradient in a prefix and in an heir, then the state before each chunk of the two.
static Matrix carve_states(const DeltaHeads *heads, CpuCarver *carver) {
    return cpu_carve_matrix(carver, TYPE_F32,
                            (3 + size_divide_up(heads->args->longest, CHUNK)) * heads->keys,
                            heads->values);
}

static int64_t room_bytes(const DeltaHeads *heads) {
    CpuCarver carver = {0};
    carve_states(heads, &carver);
    Chunk chunk = chunk_carve(heads, &carver, 0, 0, CHUNK);
    carve_gradients(&chunk, &carver);
    return carver.used;
}

static int64_t workspace(const void *state, const Op *op) {
    DeltaHeads heads = delta_heads_of(state, &op->delta_rule_backward.forward);
    return ((const Cpu *)state)->threads * room_bytes(&heads);
}

// From the state after the chunk: starts d_changes and d_k, and decays d_state.
static void through_state(const Chunk *chunk, Gradients *d, Matrix state, Matrix d_state) {
    int64_t last = chunk->tokens - 1;
    chunk_multiply(chunk, d->d_changes, chunk->k, d_state, PLAIN);
    chunk_scale(d->d_changes, d->d_changes, chunk->lasting, 1);
    chunk_scale(chunk->work, chunk->changes, chunk->lasting, 1);
    chunk_multiply(chunk, d->d_k, chunk->work, d_state, RIGHT_TRANSPOSED);
    for (int64_t t = 0; t < last; t++) {
        float share = row_dot(row_in(d->d_changes, t), row_in(chunk->changes, t));
        d->d_sums[t] -= share;
        d->d_sums[last] += share;
    }
    chunk_scale(d_state, d_state, NULL, chunk->kept[last]);
    for (int64_t row = 0; row < state.rows; row++)
        d->d_sums[last] += row_dot(row_in(d_state, row), row_in(state, row));
}

static void through_output(const Chunk *chunk, Gradients *d, Matrix flipped, Matrix d_state) {
    chunk_multiply(chunk, d->d_changes, d->scores, d->d_out, LEFT_TRANSPOSED | ADDED);
    chunk_multiply(chunk, d->d_scores, d->d_out, chunk->changes, RIGHT_TRANSPOSED);
    chunk_scale(chunk->work, d->d_out, chunk->kept, 1);
    chunk_multiply(chunk, d->d_q, chunk->work, flipped, PLAIN);
    chunk_multiply(chunk, d_state, chunk->q, chunk->work, LEFT_TRANSPOSED | ADDED);
    for (int64_t t = 0; t < chunk->tokens; t++)
        d->d_sums[t] += row_dot(row_in(d->d_q, t), row_in(chunk->q, t));
}

// Leaves minus the gradient of A in d_overlaps, and that of V in d_missed.
static void through_solution(const Chunk *chunk, Gradients *d, Matrix flipped, Matrix d_state) {
    chunk_multiply(chunk, d->d_missed, chunk->inverse, d->d_changes, LEFT_TRANSPOSED);
    chunk_multiply(chunk, d->d_overlaps, d->d_missed, chunk->changes, RIGHT_TRANSPOSED);
    for (int64_t t = 0; t < chunk->tokens; t++)
        d->d_strengths[t] = row_dot(row_in(d->d_missed, t), row_in(chunk->missed, t));
    chunk_scale(d->d_missed, d->d_missed, chunk->strengths, 1);
    chunk_scale(chunk->work, d->d_missed, chunk->kept, -1);
    chunk_multiply(chunk, d->d_k, chunk->work, flipped, ADDED);
    chunk_multiply(chunk, d_state, chunk->k, chunk->work, LEFT_TRANSPOSED | ADDED);
    for (int64_t t = 0; t < chunk->tokens; t++)
        d->d_sums[t] += row_dot(row_in(chunk->work, t), row_in(chunk->recalled, t));
}

// Through L to G, and through Q K^T and K K^T to Q and K.
static void through_squares(const Chunk *chunk, Gradients *d) {
    for (int64_t t = 0; t < chunk->tokens; t++) {
        Floats row_sum = {0};
        Floats d_strength = {0};
        for (int64_t s = 0; s < chunk->tokens; s += LANES) {
            Floats decay = row_load(row_in(chunk->decays, t), s);
            Floats d_score = row_load(row_in(d->d_scores, t), s);
            Floats d_a = floats_first(-row_load(row_in(d->d_overlaps, t), s), t - s, 0);
            Floats by_strength = d_a * row_load(row_in(chunk->overlaps, t), s);
            Floats d_exponent =
                floats_first(d_score * row_load(row_in(d->scores, t), s), t - s, 0) +
                chunk->strengths[t] * by_strength;
            row_sum += d_exponent;
            d_strength += by_strength;
            floats_store(d->d_sums + s, floats_load(d->d_sums + s) - d_exponent);
            row_store(row_in(d->d_scores, t), s, d_score * decay);
            row_store(row_in(d->symmetric, t), s, chunk->strengths[t] * d_a * decay);
        }
        d->d_sums[t] += floats_sum(row_sum);
        d->d_strengths[t] += floats_sum(d_strength);
        for (int64_t s = 0; s < t; s++)
            matrix_floats(d->symmetric, s)[t] = matrix_floats(d->symmetric, t)[s];
    }
    chunk_multiply(chunk, d->d_q, d->d_scores, chunk->k, ADDED);
    chunk_multiply(chunk, d->d_k, d->d_scores, chunk->q, LEFT_TRANSPOSED | ADDED);
    chunk_multiply(chunk, d->d_k, d->symmetric, chunk->k, ADDED);
}

static void store_gradients(const Job *job, const Chunk *chunk, const Gradients *d) {
    const DeltaHeads *heads = &job->heads;
    const DeltaRuleBackwardArgs *args = job->args;
    Matrix d_q = chunk_part(chunk, args->d_q, chunk->head / heads->group, heads->keys);
    Matrix d_k = chunk_part(chunk, args->d_k, chunk->head / heads->group, heads->keys);
    heads->tiles->finish(&d_q, &d->d_q, 1, NULL, chunk->head % heads->group > 0);
    heads->tiles->finish(&d_k, &d->d_k, 1, NULL, chunk->head % heads->group > 0);
    chunk_scale(chunk_part(chunk, args->d_v, chunk->head, heads->values), d->d_missed, NULL, 1);
    double later = 0;
    for (int64_t t = chunk->tokens - 1; t >= 0; t--) {
        later += d->d_sums[t];
        host_set(args->d_gates, chunk->first + t, chunk->head, later);
        host_set(args->d_gates, chunk->first + t, args->d_gates.cols / 2 + chunk->head,
                 d->d_strengths[t]);
    }
}

// From the first of `states`, finds that before each further chunk, and the last for any heirs.
// Returns the states after the segment's own.
static Matrix find_states(const DeltaHeads *heads, int64_t head, Segment segment, Matrix states,
                          CpuCarver room) {
    for (int64_t first = segment.first; first < segment.end; first += CHUNK) {
        Matrix state = matrix_rows(states, 0, heads->keys);
        states = matrix_rows(states, heads->keys, states.rows - heads->keys);
        if (first + CHUNK >= segment.end && segment.end == segment.heirs_end)
            break;
        Chunk chunk =
            chunk_carve(heads, &(CpuCarver){room.room, room.used}, head, first, segment.end);
        chunk_solve(&chunk, state);
        chunk_advance(&chunk, state, matrix_rows(states, 0, heads->keys));
    }
    return states;
}

static void segment_backward(const Job *job, int64_t head, Segment segment, Matrix states,
                             Matrix d_state, CpuCarver room) {
    const DeltaHeads *heads = &job->heads;
    for (int64_t i = (segment.end - segment.first - 1) / CHUNK; i >= 0; i--) {
        CpuCarver carver = room;
        Chunk chunk = chunk_carve(heads, &carver, head, segment.first + i * CHUNK, segment.end);
        Gradients d = carve_gradients(&chunk, &carver);
        Matrix state = matrix_rows(states, i * heads->keys, heads->keys);
        chunk_solve(&chunk, state);
        chunk_scores(&chunk, d.scores);
        chunk_scale(d.d_out, chunk_part(&chunk, job->args->d_out, head, heads->values), NULL, 1);
        through_state(&chunk, &d, state, d_state);
        Matrix flipped = {d.flipped, TYPE_F32, heads->values, heads->keys,
                          heads->tiles->left(state, true, TYPE_F32, d.flipped).pitch};
        through_output(&chunk, &d, flipped, d_state);
        through_solution(&chunk, &d, flipped, d_state);
        through_squares(&chunk, &d);
        store_gradients(job, &chunk, &d);
    }
}

static void head_backward(const Job *job, int64_t head, Segment segment, char *memory) {
    const DeltaHeads *heads = &job->heads;
    CpuCarver room = {memory};
    Matrix all = carve_states(heads, &room);
    Matrix d_state = matrix_rows(all, 0, heads->keys);
    Matrix d_heir = matrix_rows(all, heads->keys, heads->keys);
    Matrix states = matrix_rows(all, 2 * heads->keys, all.rows - 2 * heads->keys);
    memset(all.data, 0, 3 * heads->keys * all.pitch);
    Matrix later = find_states(heads, head, segment, states, room);
    for (int64_t index = segment.index + 1; index < segment.heirs_end_index; index++) {
        Segment heir = segment_at(heads->args->sample_starts, heads->args->families, index);
        memset(d_heir.data, 0, d_heir.rows * d_heir.pitch);
        find_states(heads, head, heir, later, room);
        segment_backward(job, head, heir, later, d_heir, room);
        heads->tiles->finish(&d_state, &d_heir, 1, NULL, true);
    }
    segment_backward(job, head, segment, states, d_state, room);
}

static void key_head_task(const void *data, int64_t task, char *memory) {
    const Job *job = data;
    const DeltaRuleArgs *args = job->heads.args;
    Segment segment = segment_at(args->sample_starts, args->families, task / job->heads.key_heads);
    for (int64_t member = 0; !segment_continues(segment) && member < job->heads.group; member++)
        head_backward(job, task % job->heads.key_heads * job->heads.group + member, segment,
                      memory);
}

static void delta_rule_backward(const KernelContext *context, const Op *op) {
    const DeltaRuleArgs *forward = &op->delta_rule_backward.forward;
    Job job = {delta_heads_of(context->state, forward), &op->delta_rule_backward};
    cpu_run(context->state,
            (CpuTasks){key_head_task, &job, (forward->sample_starts.rows - 1) * job.heads.key_heads,
                       op_cost(op).flops / 16, matrix_of(context->workspace).data,
                       room_bytes(&job.heads)});
}

void AT_LEVEL(vector_add_delta_rule_backward)(Kernel *kernels) {
    kernels[OP_DELTA_RULE_BACKWARD] = (Kernel){delta_rule_backward, workspace};
}
