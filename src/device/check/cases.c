#include "device/check/cases.h"

#include "base/nf4.h"

#include <math.h>

enum { WIDEST_LOAD = 64, WIDEST_VECTOR = 16 }; // elements

static int64_t pick(Case *test, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(test->key, test->draws++) % (uint64_t)(high - low + 1));
}

static bool flip(Case *test) {
    return pick(test, 0, 1);
}

static int64_t size(Case *test, int64_t large) {
    large *= size_max(test->shape.scale, 1);
    return test->shape.large ? pick(test, large / 2, large) : pick(test, 1, flip(test) ? 5 : 70);
}

static NumberType any_type(Case *test) {
    return flip(test) && !test->shape.only_f32 ? TYPE_BF16 : TYPE_F32;
}

// Of products, which a GPU compiles for each type.
static NumberType product_type(Case *test) {
    return test->shape.only_bf16 ? TYPE_BF16 : any_type(test);
}

static Operand *last(Case *test) {
    return &test->operands[test->operand_count - 1];
}

static Tensor take(Case *test, NumberType type, int64_t rows, int64_t cols) {
    INVARIANT(test->operand_count < MOST_OPERANDS);
    test->operands[test->operand_count++].whole = device_take_alone(test->device, type, rows, cols);
    return last(test)->whole;
}

static Tensor strided(Case *test, NumberType type, int64_t rows, int64_t cols) {
    int64_t margin = test->shape.aligned ? WIDEST_LOAD : pick(test, 0, 3);
    int64_t stride = size_round_up(cols + 2 * margin, test->shape.aligned ? WIDEST_LOAD : 1);
    return tensor_cols(tensor_rows(take(test, type, rows + 2, stride), 1, rows), margin, cols);
}

static Tensor dense(Case *test, NumberType type, int64_t rows, int64_t cols) {
    int64_t margin = test->shape.aligned ? WIDEST_LOAD : 3;
    return tensor_view(take(test, type, 1, rows * cols + 2 * margin), margin, rows, cols);
}

static Tensor like(Case *test, Tensor model) {
    return strided(test, model.type, model.rows, model.cols);
}

static Tensor like_any(Case *test, Tensor model) {
    return strided(test, any_type(test), model.rows, model.cols);
}

static Tensor any_matrix(Case *test) {
    int64_t rows = size(test, 300);
    int64_t cols = size(test, 400);
    return strided(test, any_type(test), rows, cols);
}

// Some kernels have a faster way for what most models give them: whole vectors, in bf16.
static bool is_usual(Case *test) {
    return pick(test, 0, 2) == 0 && !test->shape.only_f32;
}

static int64_t row_size(Case *test, int64_t large, bool usual) {
    return size_round_up(size(test, large), usual ? WIDEST_VECTOR : 1);
}

static NumberType row_type(Case *test, bool usual) {
    return usual ? TYPE_BF16 : any_type(test);
}

static Tensor indices(Case *test, int64_t count, int64_t below) {
    Tensor tensor = take(test, TYPE_I32, count, 1);
    last(test)->indices = alloc_zeroed(count, sizeof(int32_t));
    for (int64_t i = 0; i < count; i++)
        last(test)->indices[i] = (int32_t)pick(test, 0, below - 1);
    return tensor;
}

static Tensor perhaps(Case *test, Tensor tensor) {
    return flip(test) ? tensor : (Tensor){0};
}

static void add(Case *test, Op op) {
    test->ops[test->op_count++] = op;
}

// Every case uploads and downloads its operands.
static void make_transfer(Case *test) {
    any_matrix(test);
}

static void make_zero(Case *test) {
    add(test, (Op){OP_ZERO, .zero = {any_matrix(test)}});
}

static void make_add(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_ADD, .add = {flip(test) ? x : like_any(test, x), x,
                                   perhaps(test, like_any(test, x))}});
}

// Side by side, some with a gap before them.
static void add_terms(Case *test, MatmulArgs *args, int64_t groups) {
    for (int64_t col = 0;
         col < args->c.cols && args->term_count < MOST_TERMS && pick(test, 0, 3) > 0;) {
        col += flip(test) ? 0 : pick(test, 0, args->c.cols - col - 1);
        int64_t cols = flip(test) ? args->c.cols - col : pick(test, 1, args->c.cols - col);
        int64_t depth = pick(test, 1, pick(test, 0, 7) > 0 ? 33 : 250);
        MatmulTerm *term = &args->terms[args->term_count++];
        *term = (MatmulTerm){strided(test, args->a.type, args->c.rows, depth), .scale = 0.7F, col};
        term->b_transposed = flip(test);
        term->b = term->b_transposed ? strided(test, args->a.type, groups * cols, depth)
                                     : strided(test, args->a.type, groups * depth, cols);
        col += cols;
    }
}

static void make_grouped_matmul(Case *test, NumberType type, int64_t cols, int64_t depth,
                                int64_t layout) {
    enum { GROUPS = 4 };
    Tensor starts = indices(test, GROUPS + 1, 1);
    int32_t *cuts = last(test)->indices;
    for (int i = 0; i < GROUPS; i++)
        cuts[i + 1] = cuts[i] + (int32_t)(i == 0 || flip(test) ? size(test, 100) : 0);
    int64_t rows = cuts[GROUPS];
    add(test, (Op){OP_MATMUL,
                   .matmul = {strided(test, type == TYPE_F32 ? type : any_type(test),
                                      layout == 1 ? GROUPS * depth : rows, cols),
                              strided(test, type, rows, depth),
                              layout == 2
                                  ? strided(test, type, GROUPS * cols, depth)
                                  : strided(test, type, layout == 1 ? rows : GROUPS * depth, cols),
                              .a_transposed = layout == 1, layout == 2, flip(test), 0.5F, starts}});
    if (layout != 1 && flip(test))
        add_terms(test, &test->ops[0].matmul, GROUPS);
}

static void make_matmul(Case *test) {
    NumberType type = product_type(test);
    int64_t rows = size(test, 280);
    int64_t cols = size(test, 290);
    int64_t depth =
        pick(test, 0, 3) == 0 ? pick(test, 400, test->shape.large ? 800 : 1700) : size(test, 200);
    int64_t layout = pick(test, 0, 2);
    if (pick(test, 0, 2) == 0) {
        make_grouped_matmul(test, type, cols, depth, layout);
        return;
    }
    add(test,
        (Op){OP_MATMUL,
             .matmul = {
                 strided(test, type == TYPE_F32 ? type : any_type(test), rows, cols),
                 layout == 1 ? strided(test, type, depth, rows) : strided(test, type, rows, depth),
                 layout == 2 ? strided(test, type, cols, depth) : strided(test, type, depth, cols),
                 perhaps(test, dense(test, TYPE_F32, 1, cols)), layout == 1, layout == 2,
                 flip(test), pick(test, 0, 3) == 0 ? 0.3F : 1}});
    if (layout != 1 && flip(test))
        add_terms(test, &test->ops[0].matmul, 1);
}

static void make_gather_rows(Case *test) {
    Tensor table = any_matrix(test);
    int64_t rows = size(test, 300);
    int64_t each = pick(test, 1, 3);
    add(test,
        (Op){OP_GATHER_ROWS,
             .gather_rows = {strided(test, any_type(test), rows, table.cols), table,
                             tensor_view(indices(test, rows * each, table.rows), 0, rows, each),
                             flip(test), flip(test) ? 0 : pick(test, -2, 2)}});
}

static void make_scatter_rows(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_SCATTER_ROWS,
                   .scatter_rows = {strided(test, TYPE_F32, 9, x.cols), x, indices(test, x.rows, 9),
                                    (int32_t)pick(test, -1, 1), pick(test, -1, 1)}});
}

static void make_sum_rows(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_SUM_ROWS, .sum_rows = {dense(test, TYPE_F32, 1, x.cols), x}});
}

static void make_sum_squares(Case *test) {
    add(test, (Op){OP_SUM_SQUARES, .sum_squares = {dense(test, TYPE_F32, 1, 1),
                                                   dense(test, TYPE_F32, 1, size(test, 200000))}});
}

static Normalisation normalisation(Case *test, bool usual) {
    int64_t width = row_size(test, 200, usual) + (usual ? 0 : 2);
    int64_t rows = size(test, 200);
    int64_t runs = pick(test, 1, 3);
    return (Normalisation){strided(test, any_type(test), rows, runs * width),
                           dense(test, TYPE_F32, 1, width),
                           usual ? (Tensor){0} : perhaps(test, dense(test, TYPE_F32, 1, width)),
                           1e-2F,
                           .centred = !usual && flip(test),
                           .weight_offset = flip(test)};
}

static void make_norm(Case *test) {
    bool usual = is_usual(test);
    Normalisation norm = normalisation(test, usual);
    add(test, (Op){OP_NORM,
                   .norm = {norm, strided(test, row_type(test, usual), norm.x.rows, norm.x.cols)}});
}

static void make_norm_backward(Case *test) {
    bool usual = is_usual(test);
    Normalisation norm = normalisation(test, usual);
    Tensor d_out = strided(test, row_type(test, usual), norm.x.rows, norm.x.cols);
    bool in_place = flip(test);
    Tensor d_x = in_place ? d_out : usual ? like(test, norm.x) : like_any(test, norm.x);
    Tensor d_weight = perhaps(test, dense(test, TYPE_F32, 1, norm.weight.cols));
    Tensor d_bias = usual ? (Tensor){0} : perhaps(test, dense(test, TYPE_F32, 1, norm.weight.cols));
    add(test, (Op){OP_NORM_BACKWARD,
                   .norm_backward = {norm, d_out, d_x, d_weight, d_bias, !in_place && flip(test)}});
}

static void make_rotate(Case *test) {
    int64_t half = size(test, 64);
    int64_t head_size = 2 * half + pick(test, 0, 3);
    int64_t rows = size(test, 300);
    add(test, (Op){OP_ROTATE, .rotate = {strided(test, any_type(test), rows, 3 * head_size),
                                         dense(test, TYPE_F32, 11, 2 * half),
                                         indices(test, rows, 11), head_size, flip(test)}});
}

typedef struct {
    Tensor starts, families, positions;
    int64_t tokens, longest;
} Samples;

// A single one is often one token, as in generation. Of several, some may share a prefix.
static Samples draw_samples(Case *test, bool single) {
    enum { MOST = 6 };
    bool shares = !single && flip(test);
    int64_t count = single ? 1 : shares ? pick(test, 3, MOST) : pick(test, 1, 4);
    int32_t heads[MOST];
    int32_t first_positions[MOST];
    for (int32_t i = 0; i < count; i++)
        heads[i] = shares && i > 0 && pick(test, 0, 2) > 0 ? heads[i - 1] : i;
    Samples samples = {indices(test, count + 1, 1)};
    int32_t *starts = last(test)->indices;
    int64_t long_one = shares ? pick(test, 0, count - 1) : count / 2;
    for (int64_t i = 0; i < count; i++) {
        int64_t length = single && flip(test)   ? 1
                         : i == long_one        ? size(test, 330)
                         : shares && flip(test) ? pick(test, 1, 3)
                                                : pick(test, 1, 50);
        if (i + 1 < count && heads[i + 1] == i)
            length += SHORTEST_PREFIX - 1;
        first_positions[i] = heads[i] < i ? starts[heads[i] + 1] - starts[heads[i]] : 0;
        samples.tokens = starts[i + 1] = starts[i] + (int32_t)length;
        samples.longest = size_max(samples.longest, first_positions[i] + length);
    }
    if (shares) {
        samples.families = tensor_view(indices(test, 2 * count, 1), 0, count, 2);
        for (int32_t i = (int32_t)count - 1, end = i + 1; i >= 0;
             end = heads[i] == i ? i : end, i--) {
            last(test)->indices[2 * i] = heads[i];
            last(test)->indices[2 * i + 1] = end;
        }
    }
    samples.positions = indices(test, samples.tokens, 1);
    for (int64_t i = 0; i < count; i++)
        for (int32_t token = starts[i]; token < starts[i + 1]; token++)
            last(test)->indices[token] = first_positions[i] + token - starts[i];
    return samples;
}

static int64_t given_or(int64_t given, int64_t drawn) {
    return given > 0 ? given : drawn;
}

static AttentionArgs attention_operands(Case *test, int64_t past) {
    NumberType type = product_type(test);
    int64_t head_size =
        given_or(test->shape.head_size, test->shape.large ? 32 << pick(test, 0, 1) : size(test, 0));
    int64_t kv_heads = pick(test, 1, 2);
    int64_t heads = kv_heads * pick(test, 1, test->shape.large ? 2 : 4);
    Samples samples = draw_samples(test, past > 0);
    AttentionArgs args = {.sample_starts = samples.starts,
                          .head_size = head_size,
                          samples.longest,
                          past,
                          fminf(0.4F, 3.2F / sqrtf((float)head_size)),
                          samples.families};
    args.q = strided(test, type, samples.tokens, heads * head_size);
    args.k = strided(test, type, past + samples.tokens, kv_heads * head_size);
    args.v = like(test, args.k);
    args.out = like(test, args.q);
    args.log_sums = dense(test, TYPE_F32, heads, samples.tokens);
    return args;
}

static void make_attention(Case *test) {
    add(test, (Op){OP_ATTENTION,
                   .attention = attention_operands(test, flip(test) ? 0 : size(test, 400))});
}

static void make_attention_backward(Case *test) {
    AttentionArgs args = attention_operands(test, 0);
    add(test, (Op){OP_ATTENTION, .attention = args});
    add(test, (Op){OP_ATTENTION_BACKWARD,
                   .attention_backward = {args, like(test, args.q), like(test, args.q),
                                          like(test, args.k), like(test, args.k)}});
}

static ActivateArgs activation(Case *test) {
    bool usual = is_usual(test);
    int64_t rows = size(test, 300);
    int64_t cols = row_size(test, 400, usual);
    Tensor x = strided(test, row_type(test, usual), rows, cols);
    return (ActivateArgs){usual ? ACTIVATION_SILU : (Activation)pick(test, 0, 2), like(test, x), x,
                          perhaps(test, like(test, x))};
}

static void make_activate(Case *test) {
    add(test, (Op){OP_ACTIVATE, .activate = activation(test)});
}

static void make_activate_backward(Case *test) {
    ActivateArgs args = activation(test);
    add(test, (Op){OP_ACTIVATE_BACKWARD,
                   .activate_backward = {args.function, args.x, args.factor, args.out,
                                         flip(test) ? args.x : like(test, args.x), args.factor}});
}

static void make_dropout(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_DROPOUT, .dropout = {like_any(test, x), x, indices(test, x.rows, 5),
                                           indices(test, x.rows, 99), test->key, 0.3F, flip(test),
                                           pick(test, 0, 99)}});
}

static void make_scale_rows(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_SCALE_ROWS, .scale_rows = {flip(test) ? x : like_any(test, x), x,
                                                 dense(test, TYPE_F32, x.rows, 1)}});
}

static void make_dot_rows(Case *test) {
    Tensor a = any_matrix(test);
    add(test,
        (Op){OP_DOT_ROWS, .dot_rows = {dense(test, TYPE_F32, a.rows, 1), a, like_any(test, a)}});
}

// The backward pass reads the indices, which checks those too.
static void make_route(Case *test) {
    Samples samples = draw_samples(test, false);
    int64_t tokens = samples.tokens;
    int64_t experts = size(test, 256);
    int64_t top = pick(test, 1, size_min(experts, 8));
    RouteArgs args = {dense(test, TYPE_F32, tokens, experts),
                      samples.starts,
                      flip(test),
                      tensor_view(indices(test, tokens * top, 1), 0, tokens, top),
                      tensor_view(indices(test, tokens * top, 1), 0, tokens, top),
                      indices(test, tokens * top, 1),
                      dense(test, TYPE_F32, tokens * top, 1),
                      indices(test, experts + 1, 1),
                      dense(test, TYPE_F32, samples.starts.rows - 1, experts),
                      perhaps(test, dense(test, TYPE_F32, 1, experts + 1))};
    add(test, (Op){OP_ROUTE, .route = args});
    add(test,
        (Op){OP_ROUTE_BACKWARD, .route_backward = {args, dense(test, TYPE_F32, tokens * top, 1),
                                                   like_any(test, args.probabilities), 0.1F}});
}

static void make_convolve(Case *test) {
    bool transposed = flip(test);
    bool usual = is_usual(test);
    int64_t taps = usual ? 4 : pick(test, 1, 5);
    int64_t earlier = !transposed && flip(test) ? taps - 1 : 0;
    Samples samples = draw_samples(test, earlier > 0);
    for (int64_t i = 0; i < samples.tokens; i++)
        last(test)->indices[i] += earlier > 0 ? 2 : 0;
    int64_t cols = row_size(test, 400, usual);
    Tensor x = strided(test, row_type(test, usual), earlier + samples.tokens, cols);
    add(test,
        (Op){OP_CONVOLVE, .convolve = {strided(test, row_type(test, usual), samples.tokens, x.cols),
                                       x, dense(test, TYPE_F32, x.cols, taps), samples.positions,
                                       transposed, samples.starts, samples.families}});
}

static void make_convolve_taps(Case *test) {
    Samples samples = draw_samples(test, false);
    Tensor x = strided(test, TYPE_BF16, samples.tokens, size(test, 400));
    add(test,
        (Op){OP_CONVOLVE_TAPS, .convolve_taps = {dense(test, TYPE_F32, x.cols, pick(test, 1, 5)), x,
                                                 like_any(test, x), samples.positions,
                                                 samples.starts, samples.families}});
}

static void make_delta_gates(Case *test) {
    Tensor a = any_matrix(test);
    DeltaGatesArgs args = {dense(test, TYPE_F32, a.rows, 2 * a.cols), a, like(test, a),
                           dense(test, TYPE_F32, 1, a.cols), dense(test, TYPE_F32, 1, a.cols)};
    add(test, (Op){OP_DELTA_GATES, .delta_gates = args});
    add(test, (Op){OP_DELTA_GATES_BACKWARD,
                   .delta_gates_backward = {args, dense(test, TYPE_F32, a.rows, 2 * a.cols),
                                            like(test, a), like(test, a),
                                            perhaps(test, dense(test, TYPE_F32, 1, a.cols)),
                                            perhaps(test, dense(test, TYPE_F32, 1, a.cols))}});
}

static Tensor within(Case *test, Tensor tensor, float low, float high) {
    last(test)->low = low;
    last(test)->high = high;
    return tensor;
}

// Keys of about unit length, and gates from slow to fast decay, as the layer gives them.
static DeltaRuleArgs delta_rule_operands(Case *test, bool remembers) {
    NumberType type = product_type(test);
    Samples samples = draw_samples(test, remembers);
    int64_t keys =
        given_or(test->shape.key_size, test->shape.large ? 32 << pick(test, 0, 1) : size(test, 0));
    int64_t values = test->shape.large ? 32 : size(test, 0);
    int64_t key_heads = pick(test, 1, 2);
    int64_t heads = key_heads * pick(test, 1, 2);
    float bound = 1.3F / sqrtf((float)keys);
    DeltaRuleArgs args = {.sample_starts = samples.starts,
                          .key_size = keys,
                          .longest = samples.longest,
                          samples.families};
    args.q = strided(test, type, samples.tokens, key_heads * keys);
    args.k = within(test, like(test, args.q), -bound, bound);
    args.v = strided(test, type, samples.tokens, heads * values);
    args.out = like(test, args.v);
    args.gates = dense(test, TYPE_F32, samples.tokens, 2 * heads);
    args.memory = remembers ? dense(test, TYPE_F32, heads * keys, values) : (Tensor){0};
    Tensor inputs = strided(test, TYPE_F32, samples.tokens, heads);
    add(test, (Op){OP_DELTA_GATES,
                   .delta_gates = {args.gates, inputs, inputs,
                                   within(test, dense(test, TYPE_F32, 1, heads), -6, 0.5F),
                                   tensor_rows(inputs, 0, 1)}});
    return args;
}

static void make_delta_rule(Case *test) {
    DeltaRuleArgs args = delta_rule_operands(test, flip(test));
    add(test, (Op){OP_DELTA_RULE, .delta_rule = args});
}

static void make_delta_rule_backward(Case *test) {
    DeltaRuleArgs args = delta_rule_operands(test, false);
    add(test,
        (Op){OP_DELTA_RULE_BACKWARD,
             .delta_rule_backward = {args, like(test, args.v), like(test, args.q),
                                     like(test, args.k), like(test, args.v),
                                     dense(test, TYPE_F32, args.gates.rows, args.gates.cols)}});
}

static void make_cross_entropy(Case *test) {
    int64_t rows = size(test, 20);
    Tensor logits = strided(test, TYPE_F32, rows, size(test, 9000));
    last(test)->unspecified = true;
    CrossEntropyArgs args = {logits, indices(test, rows, logits.cols)};
    args.weights = dense(test, TYPE_F32, rows, 1);
    args.losses = dense(test, TYPE_F32, rows, 1);
    args.d_logits = perhaps(test, like_any(test, logits));
    if (flip(test)) {
        args.summaries = strided(test, TYPE_F32, 3, 2 * rows);
        args.first_class = logits.cols / 2;
        add(test, (Op){OP_SUMMARISE_LOGITS,
                       .summarise_logits = {tensor_rows(args.summaries, 1, 1), logits, args.targets,
                                            args.first_class, (float)pick(test, 0, 1)}});
    }
    add(test, (Op){OP_CROSS_ENTROPY, .cross_entropy = args});
}

static void make_distill(Case *test) {
    int64_t rows = size(test, 20);
    Tensor logits = strided(test, TYPE_F32, rows, size(test, 9000));
    DistillArgs args = {logits, like(test, logits), .first_class = logits.cols / 2, .alpha = 0.3F,
                        .temperature = 1.7F};
    args.targets = indices(test, rows, logits.cols);
    args.weights = dense(test, TYPE_F32, rows, 1);
    args.losses = dense(test, TYPE_F32, rows, 1);
    args.divergences = dense(test, TYPE_F32, rows, 1);
    args.d_logits = perhaps(test, like_any(test, logits));
    for (int i = 0; i < 3; i++)
        args.summaries[i] = strided(test, TYPE_F32, 2, 2 * rows);
    add(test, (Op){OP_SUMMARISE_LOGITS,
                   .summarise_logits = {tensor_rows(args.summaries[2], 1, 1), args.teacher_logits,
                                        args.targets, args.first_class, args.temperature}});
    add(test, (Op){OP_DISTILL, .distill = args});
}

static void make_dequantise(Case *test) {
    int64_t count = size(test, 5000);
    Tensor blocks = indices(test, count * NF4_WORDS, 1LL << 31);
    for (int64_t i = 0; i < count; i++)
        memcpy(&last(test)->indices[(i + 1) * NF4_WORDS - 1],
               &(float){(float)pick(test, 0, 99) / 50}, sizeof(float));
    add(test, (Op){OP_DEQUANTISE,
                   .dequantise = {dense(test, any_type(test), count, NF4_VALUES), blocks}});
}

static void make_adamw(Case *test) {
    int64_t count = size(test, 50000);
    Tensor variance = dense(test, TYPE_F32, 1, count);
    last(test)->high = 2;
    add(test,
        (Op){OP_ADAMW, .adamw = {dense(test, TYPE_F32, 1, count), dense(test, TYPE_F32, 1, count),
                                 dense(test, TYPE_F32, 1, count), variance,
                                 perhaps(test, dense(test, TYPE_BF16, 1, count)), 0.1, 0.9, 0.95,
                                 1e-3, 0.2, 0.7, pick(test, 1, 9)}});
}

CaseMaker *const conformance_table[OP_KINDS] = {
    [OP_UPLOAD] = make_transfer,
    [OP_DOWNLOAD] = make_transfer,
    [OP_ZERO] = make_zero,
    [OP_ADD] = make_add,
    [OP_MATMUL] = make_matmul,
    [OP_GATHER_ROWS] = make_gather_rows,
    [OP_SCATTER_ROWS] = make_scatter_rows,
    [OP_SUM_ROWS] = make_sum_rows,
    [OP_SUM_SQUARES] = make_sum_squares,
    [OP_NORM] = make_norm,
    [OP_NORM_BACKWARD] = make_norm_backward,
    [OP_ROTATE] = make_rotate,
    [OP_ATTENTION] = make_attention,
    [OP_ATTENTION_BACKWARD] = make_attention_backward,
    [OP_ACTIVATE] = make_activate,
    [OP_ACTIVATE_BACKWARD] = make_activate_backward,
    [OP_DROPOUT] = make_dropout,
    [OP_SCALE_ROWS] = make_scale_rows,
    [OP_DOT_ROWS] = make_dot_rows,
    [OP_ROUTE] = make_route,
    [OP_ROUTE_BACKWARD] = make_route,
    [OP_CONVOLVE] = make_convolve,
    [OP_CONVOLVE_TAPS] = make_convolve_taps,
    [OP_DELTA_GATES] = make_delta_gates,
    [OP_DELTA_GATES_BACKWARD] = make_delta_gates,
    [OP_DELTA_RULE] = make_delta_rule,
    [OP_DELTA_RULE_BACKWARD] = make_delta_rule_backward,
    [OP_CROSS_ENTROPY] = make_cross_entropy,
    [OP_SUMMARISE_LOGITS] = make_cross_entropy,
    [OP_ADAMW] = make_adamw,
    [OP_DISTILL] = make_distill,
    [OP_DEQUANTISE] = make_dequantise,
};
