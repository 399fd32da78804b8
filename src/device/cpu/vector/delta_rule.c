// A chunk of the delta rule, and the forward pass.
#include "device/cpu/vector/delta_rule.h"

Matrix chunk_carve_rows(const Chunk *chunk, CpuCarver *carver, int64_t cols) {
    // An odd number of cache lines a row spreads the rows over the cache's sets.
    int64_t width = size_round_up(cols == SQUARE ? CHUNK : cols, TILE_SIDE) | TILE_SIDE;
    return matrix_part(cpu_carve_matrix(carver, TYPE_F32, CHUNK, width), 0, chunk->tokens, 0,
                       cols == SQUARE ? chunk->tokens : cols);
}

Chunk chunk_carve(const DeltaHeads *heads, CpuCarver *carver, int64_t head, int64_t first,
                  int64_t end) {
    Chunk chunk = {heads, .first = first, .tokens = size_min(end - first, CHUNK), .head = head};
    int64_t side = size_max(size_max(heads->keys, heads->values), CHUNK);
    chunk.left = cpu_carve(carver, tile_room(side, side, TYPE_F32));
    chunk.right = cpu_carve(carver, tile_room(side, side, TYPE_F32));
    chunk.q = chunk_carve_rows(&chunk, carver, heads->keys);
    chunk.k = chunk_carve_rows(&chunk, carver, heads->keys);
    chunk.decays = chunk_carve_rows(&chunk, carver, SQUARE);
    chunk.overlaps = chunk_carve_rows(&chunk, carver, SQUARE);
    chunk.inverse = chunk_carve_rows(&chunk, carver, SQUARE);
    chunk.recalled = chunk_carve_rows(&chunk, carver, heads->values);
    chunk.missed = chunk_carve_rows(&chunk, carver, heads->values);
    chunk.changes = chunk_carve_rows(&chunk, carver, heads->values);
    chunk.work = chunk_carve_rows(&chunk, carver, heads->values);
    return chunk;
}

void chunk_multiply(const Chunk *chunk, Matrix c, Matrix a, Matrix b, int form) {
    const Tiles *tiles = chunk->heads->tiles;
    NumberType type = HAS_BF16 && a.type == b.type ? a.type : TYPE_F32;
    // With so few rows in c, packing b would take a third as long as the product.
    bool in_place = !(form & RIGHT_TRANSPOSED) && b.type == TYPE_F32 && b.cols % LANES == 0;
    tiles->multiply(&(TileProduct){
        .c = c,
        .left = tiles->left(a, form & LEFT_TRANSPOSED, type, chunk->left),
        .right = in_place ? (TileOperand){b.data, b.pitch, PANEL_COLS * TILE_WORD}
                          : tiles->right(b, form & RIGHT_TRANSPOSED, type, chunk->right),
        .type = type,
        .depth = tile_words(form & LEFT_TRANSPOSED ? a.rows : a.cols, type),
        .scale = 1,
        .accumulate = form & ADDED});
}

void chunk_scale(Matrix to, Matrix from, const float *factors, float sign) {
    bool plain = to.type == TYPE_F32 && from.type == TYPE_F32 && to.cols % LANES == 0;
    for (int64_t row = 0; row < to.rows; row++) {
        float factor = factors ? sign * factors[row] : sign;
        if (!plain)
            row_scale(row_in(to, row), row_in(from, row), factor, false);
        for (int64_t col = 0; plain && col < to.cols; col += LANES)
            floats_store(matrix_floats(to, row) + col,
                         factor * floats_load(matrix_floats(from, row) + col));
    }
}

static void read_gates(Chunk *chunk) {
    Tensor gates = chunk->heads->args->gates;
    double sum = 0;
    for (int64_t t = 0; t < chunk->tokens; t++) {
        sum += host_get(gates, chunk->first + t, chunk->head);
        chunk->sums[t] = (float)sum;
        chunk->strengths[t] =
            (float)host_get(gates, chunk->first + t, gates.cols / 2 + chunk->head);
    }
    for (int64_t t = 0; t < chunk->tokens; t++) {
        chunk->kept[t] = expf(chunk->sums[t]);
        chunk->lasting[t] = expf((float)sum - chunk->sums[t]);
        // Masked before the exponential, which would overflow above the diagonal.
        for (int64_t s = 0; s < chunk->tokens; s += LANES)
            row_store(
                row_in(chunk->decays, t), s,
                floats_exp2(floats_first(LOG2_E * (chunk->sums[t] - floats_load(chunk->sums + s)),
                                         t + 1 - s, -INFINITY)));
    }
}

static void apply_decays(const Chunk *chunk, Matrix square) {
    for (int64_t t = 0; t < chunk->tokens; t++)
        for (int64_t s = 0; s < chunk->tokens; s += LANES)
            row_store(row_in(square, t), s,
                      row_load(row_in(square, t), s) * row_load(row_in(chunk->decays, t), s));
}

// Forward substitution, a row of the inverse at a time.
static void invert(const Chunk *chunk) {
    enum { VECTORS = CHUNK / LANES };
    for (int64_t t = 0; t < chunk->tokens; t++) {
        const float *overlaps = matrix_floats(chunk->overlaps, t);
        float *row = matrix_floats(chunk->inverse, t);
        Floats sums[VECTORS] = {0};
        for (int64_t s = 0; s < t; s++) {
            UNROLLED
            for (int i = 0; i < VECTORS; i++)
                sums[i] += overlaps[s] * floats_load(matrix_floats(chunk->inverse, s) + i * LANES);
        }
        UNROLLED
        for (int i = 0; i < VECTORS; i++)
            floats_store(row + i * LANES, -chunk->strengths[t] * sums[i]);
        row[t] = 1;
    }
}

// Products of two inputs lose nothing in their own type, which may be the faster one.
static Matrix key_part(const Chunk *chunk, Tensor tensor) {
    return chunk_part(chunk, tensor, chunk->head / chunk->heads->group, chunk->heads->keys);
}

void chunk_solve(Chunk *chunk, Matrix state) {
    const DeltaHeads *heads = chunk->heads;
    Matrix v = chunk_part(chunk, heads->args->v, chunk->head, heads->values);
    read_gates(chunk);
    Matrix k = key_part(chunk, heads->args->k);
    chunk_scale(chunk->k, k, NULL, 1);
    chunk_multiply(chunk, chunk->overlaps, k, k, RIGHT_TRANSPOSED);
    apply_decays(chunk, chunk->overlaps);
    invert(chunk);
    chunk_multiply(chunk, chunk->recalled, chunk->k, state, PLAIN);
    for (int64_t t = 0; t < chunk->tokens; t++)
        for (int64_t col = 0; col < heads->values; col += LANES) {
            Floats missed = row_load(row_in(v, t), col) -
                            chunk->kept[t] * row_load(row_in(chunk->recalled, t), col);
            row_store(row_in(chunk->missed, t), col, missed);
            row_store(row_in(chunk->work, t), col, chunk->strengths[t] * missed);
        }
    chunk_multiply(chunk, chunk->changes, chunk->inverse, chunk->work, PLAIN);
}

void chunk_scores(const Chunk *chunk, Matrix scores) {
    Matrix q = key_part(chunk, chunk->heads->args->q);
    chunk_scale(chunk->q, q, NULL, 1);
    chunk_multiply(chunk, scores, q, key_part(chunk, chunk->heads->args->k), RIGHT_TRANSPOSED);
    apply_decays(chunk, scores);
}

void chunk_advance(const Chunk *chunk, Matrix before, Matrix after) {
    chunk_scale(after, before, NULL, chunk->kept[chunk->tokens - 1]);
    chunk_scale(chunk->work, chunk->changes, chunk->lasting, 1);
    chunk_multiply(chunk, after, chunk->k, chunk->work, LEFT_TRANSPOSED | ADDED);
}

static int64_t room_bytes(const DeltaHeads *heads) {
    CpuCarver carver = {0};
    cpu_carve_matrix(&carver, TYPE_F32, 2 * heads->keys, heads->values);
    chunk_carve(heads, &carver, 0, 0, CHUNK);
    return carver.used;
}

static int64_t workspace(const void *state, const Op *op) {
    DeltaHeads heads = delta_heads_of(state, &op->delta_rule);
    return ((const Cpu *)state)->threads * room_bytes(&heads);
}

static void segment_forward(const DeltaHeads *heads, int64_t head, Segment segment, Matrix state,
                            CpuCarver room) {
    const DeltaRuleArgs *args = heads->args;
    for (int64_t first = segment.first; first < segment.end; first += CHUNK) {
        Chunk chunk =
            chunk_carve(heads, &(CpuCarver){room.room, room.used}, head, first, segment.end);
        Matrix scores = chunk.overlaps; // both are done with once the chunk is solved
        Matrix out = chunk.recalled;
        chunk_solve(&chunk, state);
        chunk_scores(&chunk, scores);
        chunk_multiply(&chunk, out, chunk.q, state, PLAIN);
        chunk_scale(out, out, chunk.kept, 1);
        chunk_multiply(&chunk, out, scores, chunk.changes, ADDED);
        chunk_scale(chunk_part(&chunk, args->out, head, heads->values), out, NULL, 1);
        if (first + CHUNK < segment.end || segment.end < segment.heirs_end ||
            tensor_exists(args->memory))
            chunk_advance(&chunk, state, state);
    }
}

static void head_task(const void *data, int64_t task, char *memory) {
    const DeltaHeads *heads = data;
    const DeltaRuleArgs *args = heads->args;
    int64_t count = heads->key_heads * heads->group;
    int64_t head = task % count;
    Segment segment = segment_at(args->sample_starts, args->families, task / count);
    if (segment_continues(segment))
        return;
    CpuCarver carver = {memory};
    Matrix states = cpu_carve_matrix(&carver, TYPE_F32, 2 * heads->keys, heads->values);
    Matrix state = matrix_rows(states, 0, heads->keys);
    Matrix copy = matrix_rows(states, heads->keys, heads->keys);
    if (tensor_exists(args->memory))
        state = matrix_rows(matrix_of(args->memory), head * heads->keys, heads->keys);
    else
        memset(state.data, 0, state.rows * state.pitch);
    segment_forward(heads, head, segment, state, carver);
    for (int64_t heir = segment.index + 1; heir < segment.heirs_end_index; heir++) {
        chunk_scale(copy, state, NULL, 1);
        segment_forward(heads, head, segment_at(args->sample_starts, args->families, heir), copy,
                        carver);
    }
}

static void delta_rule(const KernelContext *context, const Op *op) {
    DeltaHeads heads = delta_heads_of(context->state, &op->delta_rule);
    cpu_run(context->state,
            (CpuTasks){head_task, &heads,
                       (op->delta_rule.sample_starts.rows - 1) * heads.key_heads * heads.group,
                       op_cost(op).flops / 16, matrix_of(context->workspace).data,
                       room_bytes(&heads)});
}

void AT_LEVEL(vector_add_delta_rule)(Kernel *kernels) {
    kernels[OP_DELTA_RULE] = (Kernel){delta_rule, workspace};
}
