#include "support/conformance.h"

static int64_t pick(Case *test, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(test->key, test->draws++) % (uint64_t)(high - low + 1));
}

static bool flip(Case *test) {
    return pick(test, 0, 1);
}

static int64_t size(Case *test, int64_t large) {
    return test->large ? pick(test, large / 2, large) : pick(test, 1, flip(test) ? 5 : 70);
}

static NumberType any_type(Case *test) {
    return flip(test) ? TYPE_BF16 : TYPE_F32;
}

static Operand *last(Case *test) {
    return &test->operands[test->operand_count - 1];
}

static Tensor take(Case *test, NumberType type, int64_t rows, int64_t cols) {
    INVARIANT(test->operand_count < MOST_OPERANDS);
    test->operands[test->operand_count++].whole =
        device_take(test->device, MEMORY_SCRATCH, type, rows, cols);
    return last(test)->whole;
}

static Tensor strided(Case *test, NumberType type, int64_t rows, int64_t cols) {
    int64_t margin = pick(test, 0, 3);
    return tensor_cols(tensor_rows(take(test, type, rows + 2, cols + 2 * margin), 1, rows), margin,
                       cols);
}

static Tensor dense(Case *test, NumberType type, int64_t rows, int64_t cols) {
    return tensor_view(take(test, type, 1, rows * cols + 6), 3, rows, cols);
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

static void make_matmul(Case *test) {
    NumberType type = any_type(test);
    int64_t rows = size(test, 280);
    int64_t cols = size(test, 290);
    int64_t depth =
        pick(test, 0, 3) == 0 ? pick(test, 400, test->large ? 800 : 1700) : size(test, 200);
    int64_t layout = pick(test, 0, 2);
    add(test,
        (Op){OP_MATMUL,
             .matmul = {
                 strided(test, type == TYPE_F32 ? type : any_type(test), rows, cols),
                 layout == 1 ? strided(test, type, depth, rows) : strided(test, type, rows, depth),
                 layout == 2 ? strided(test, type, cols, depth) : strided(test, type, depth, cols),
                 perhaps(test, dense(test, TYPE_F32, 1, cols)), layout == 1, layout == 2,
                 flip(test), pick(test, 0, 3) == 0 ? 0.3F : 1}});
}

static void make_gather_rows(Case *test) {
    Tensor table = any_matrix(test);
    int64_t rows = size(test, 300);
    add(test,
        (Op){OP_GATHER_ROWS, .gather_rows = {strided(test, any_type(test), rows, table.cols), table,
                                             indices(test, rows, table.rows), flip(test)}});
}

static void make_scatter_rows(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_SCATTER_ROWS,
                   .scatter_rows = {strided(test, TYPE_F32, 9, x.cols), x, indices(test, x.rows, 9),
                                    (int32_t)pick(test, -1, 1)}});
}

static void make_sum_rows(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_SUM_ROWS, .sum_rows = {dense(test, TYPE_F32, 1, x.cols), x}});
}

static void make_sum_squares(Case *test) {
    add(test, (Op){OP_SUM_SQUARES, .sum_squares = {dense(test, TYPE_F32, 1, 1),
                                                   dense(test, TYPE_F32, 1, size(test, 200000))}});
}

static Normalisation normalisation(Case *test) {
    int64_t width = size(test, 200) + 2;
    int64_t rows = size(test, 200);
    int64_t runs = pick(test, 1, 3);
    return (Normalisation){strided(test, any_type(test), rows, runs * width),
                           dense(test, TYPE_F32, 1, width),
                           perhaps(test, dense(test, TYPE_F32, 1, width)),
                           1e-2F,
                           flip(test),
                           flip(test)};
}

static void make_norm(Case *test) {
    Normalisation norm = normalisation(test);
    add(test, (Op){OP_NORM, .norm = {norm, like_any(test, norm.x)}});
}

static void make_norm_backward(Case *test) {
    Normalisation norm = normalisation(test);
    Tensor d_out = like_any(test, norm.x);
    bool in_place = flip(test);
    add(test, (Op){OP_NORM_BACKWARD,
                   .norm_backward = {norm, d_out, in_place ? d_out : like_any(test, norm.x),
                                     perhaps(test, dense(test, TYPE_F32, 1, norm.weight.cols)),
                                     perhaps(test, dense(test, TYPE_F32, 1, norm.weight.cols)),
                                     !in_place && flip(test)}});
}

static void make_rotate(Case *test) {
    int64_t half = size(test, 64);
    int64_t head_size = 2 * half + pick(test, 0, 3);
    int64_t rows = size(test, 300);
    add(test, (Op){OP_ROTATE, .rotate = {strided(test, any_type(test), rows, 3 * head_size),
                                         dense(test, TYPE_F32, 11, 2 * half),
                                         indices(test, rows, 11), head_size, flip(test)}});
}

static AttentionArgs attention_operands(Case *test, int64_t past) {
    NumberType type = any_type(test);
    int64_t head_size = test->large ? 32 << pick(test, 0, 1) : size(test, 0);
    int64_t kv_heads = pick(test, 1, 2);
    int64_t heads = kv_heads * pick(test, 1, test->large ? 2 : 4);
    int64_t samples = past > 0 ? 1 : pick(test, 1, 4);
    AttentionArgs args = {.sample_starts = indices(test, samples + 1, 1),
                          .head_size = head_size,
                          .past = past,
                          .scale = 0.4F};
    int32_t *starts = last(test)->indices;
    for (int64_t i = 0; i < samples; i++) {
        int64_t length = past > 0 && flip(test) ? 1
                         : i == samples / 2     ? size(test, 330)
                                                : pick(test, 1, 50);
        starts[i + 1] = starts[i] + (int32_t)length;
        args.longest = size_max(args.longest, length);
    }
    args.q = strided(test, type, starts[samples], heads * head_size);
    args.k = strided(test, type, past + starts[samples], kv_heads * head_size);
    args.v = like(test, args.k);
    args.out = like(test, args.q);
    args.log_sums = dense(test, TYPE_F32, heads, starts[samples]);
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

static void make_activate(Case *test) {
    Tensor x = any_matrix(test);
    add(test, (Op){OP_ACTIVATE, .activate = {(Activation)pick(test, 0, 2), like(test, x), x,
                                             perhaps(test, like(test, x))}});
}

static void make_activate_backward(Case *test) {
    Tensor x = any_matrix(test);
    Tensor factor = perhaps(test, like(test, x));
    add(test, (Op){OP_ACTIVATE_BACKWARD,
                   .activate_backward = {(Activation)pick(test, 0, 2), x, factor, like(test, x),
                                         flip(test) ? x : like(test, x), factor}});
}

static void make_dropout(Case *test) {
    Tensor x = any_matrix(test);
    add(test,
        (Op){OP_DROPOUT, .dropout = {like_any(test, x), x, indices(test, x.rows, 5),
                                     indices(test, x.rows, 99), test->key, 0.3F, flip(test)}});
}

static void make_cross_entropy(Case *test) {
    int64_t rows = size(test, 20);
    Tensor logits = strided(test, TYPE_F32, rows, size(test, 9000));
    last(test)->unspecified = true;
    add(test, (Op){OP_CROSS_ENTROPY,
                   .cross_entropy = {logits, indices(test, rows, logits.cols),
                                     dense(test, TYPE_F32, rows, 1), dense(test, TYPE_F32, rows, 1),
                                     perhaps(test, like_any(test, logits))}});
}

static void make_adamw(Case *test) {
    int64_t count = size(test, 50000);
    Tensor variance = dense(test, TYPE_F32, 1, count);
    last(test)->positive = true;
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
    [OP_CROSS_ENTROPY] = make_cross_entropy,
    [OP_ADAMW] = make_adamw,
};
