// The final norm and the head, fused with the loss, so that the full logits never exist.
#include "model/model.h"

#include "base/alloc.h"

enum { CHUNK_ROWS = 256 };

static void hold(Model *model, void (*change)(ParameterStore *store, int unit)) {
    change(&model->store, HEAD_UNIT);
    if (model->head == model->embedding)
        change(&model->store, EMBEDDING_UNIT);
}

static Tensor scratch(const Pass *pass, NumberType type, int64_t rows, int64_t cols) {
    return device_take(pass->device, MEMORY_SCRATCH, type, rows, cols);
}

static Tensor project(const Model *model, const Pass *pass, Tensor hidden, Tensor normed) {
    Tensor logits = scratch(pass, TYPE_F32, hidden.rows, model->config->vocabulary);
    norm_forward(&model->head_norm, pass, hidden, normed);
    op_matmul(pass->stream, (MatmulArgs){logits, normed, parameter_value(model->head),
                                         .b_transposed = true, .scale = 1});
    return logits;
}

static void chunk_loss(const Model *model, const Pass *pass, const HeadLoss *loss, int64_t first,
                       int64_t rows) {
    Stream *stream = pass->stream;
    Tensor label_rows = tensor_rows(pass->label_rows, first, rows);
    Tensor hidden = scratch(pass, TYPE_F32, rows, loss->hidden.cols);
    Tensor normed = scratch(pass, pass->type, rows, hidden.cols);
    op_gather_rows(stream, (GatherRowsArgs){hidden, loss->hidden, label_rows});
    CrossEntropyArgs args = {.logits = project(model, pass, hidden, normed),
                             .targets = tensor_rows(pass->targets, first, rows),
                             .losses = tensor_rows(loss->losses, first, rows)};
    if (!tensor_exists(loss->d_hidden)) {
        op_cross_entropy(stream, args);
        return;
    }
    args.weights = tensor_rows(loss->weights, first, rows);
    args.d_logits = scratch(pass, pass->type, rows, args.logits.cols);
    op_cross_entropy(stream, args);
    if (model->head->trains)
        op_matmul(stream, (MatmulArgs){parameter_gradient(model->head), args.d_logits, normed,
                                       .a_transposed = true, .accumulate = true, .scale = 1});
    Tensor d_rows = scratch(pass, TYPE_F32, rows, hidden.cols);
    op_matmul(stream,
              (MatmulArgs){d_rows, args.d_logits, parameter_value(model->head), .scale = 1});
    norm_backward(&model->head_norm, pass, hidden, d_rows, d_rows, false);
    op_scatter_rows(stream, (ScatterRowsArgs){loss->d_hidden, d_rows, label_rows, -1});
}

void head_loss(Model *model, const Pass *pass, HeadLoss loss) {
    int64_t labels = pass->shape.labels;
    hold(model, store_acquire);
    if (tensor_exists(loss.d_hidden))
        op_zero(pass->stream, (ZeroArgs){loss.d_hidden});
    for (int64_t first = 0; first < labels; first += CHUNK_ROWS) {
        int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
        chunk_loss(model, pass, &loss, first, size_min(CHUNK_ROWS, labels - first));
        device_rewind(pass->device, MEMORY_SCRATCH, mark);
    }
    hold(model, store_release);
}

Tensor head_logits(Model *model, const Pass *pass, Tensor hidden) {
    hold(model, store_acquire);
    Tensor logits =
        project(model, pass, hidden, scratch(pass, pass->type, hidden.rows, hidden.cols));
    hold(model, store_release);
    return logits;
}
