// The final norm and the head, fused with the loss, so that the full logits never exist.
#include "model/model.h"

#include "base/alloc.h"

enum { CHUNK_ROWS = 256 };

static Tensor scratch(const Pass *pass, NumberType type, int64_t rows, int64_t cols) {
    return device_take(pass->device, MEMORY_SCRATCH, type, rows, cols);
}

static Tensor project(const Model *model, const Pass *pass, Tensor hidden, Tensor normed) {
    Tensor logits = scratch(pass, TYPE_F32, hidden.rows, model->vocabulary.count);
    norm_forward(&model->head_norm, pass, hidden, normed);
    op_matmul(pass->stream, (MatmulArgs){logits, normed, parameter_value(model->head),
                                         .b_transposed = true, .scale = 1});
    return logits;
}

// What each tensor rank has found among its part of the vocabulary.
static Tensor summarise(const Pass *pass, const CrossEntropyArgs *args) {
    Group tensor = pass->grid->tensor;
    Tensor summaries = scratch(pass, TYPE_F32, tensor.size, 2 * args->logits.rows);
    op_summarise_logits(pass->stream,
                        (SummariseLogitsArgs){group_part(tensor, summaries), args->logits,
                                              args->targets, args->first_class});
    exchange_gather(pass->exchange, tensor, summaries);
    return summaries;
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
                             .losses = tensor_rows(loss->losses, first, rows),
                             .first_class = model->vocabulary.first};
    if (pass->grid->tensor.size > 1)
        args.summaries = summarise(pass, &args);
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

static void all_chunks(const Model *model, const Pass *pass, const HeadLoss *loss) {
    int64_t labels = pass->shape.labels;
    for (int64_t first = 0; first < labels; first += CHUNK_ROWS) {
        int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
        chunk_loss(model, pass, loss, first, size_min(CHUNK_ROWS, labels - first));
        device_rewind(pass->device, MEMORY_SCRATCH, mark);
    }
}

static void train_head(Model *model, const Pass *pass, HeadLoss loss) {
    Group tensor = pass->grid->tensor;
    Tensor d_share = loss.d_hidden;
    if (tensor.size > 1)
        loss.d_hidden = scratch(pass, TYPE_F32, loss.hidden.rows, loss.hidden.cols);
    store_prefetch(&model->store, model_first_backward_unit(model, pass, model->branch_count));
    store_open_gradients(&model->store, model->head_unit);
    op_zero(pass->stream, (ZeroArgs){loss.d_hidden});
    all_chunks(model, pass, &loss);
    bool embedding_follows = model->head_unit == EMBEDDING_UNIT && pass->grid->pipeline.size == 1;
    store_close_gradients(&model->store, model->head_unit, pass->is_final && !embedding_follows);
    if (tensor.size > 1)
        exchange_reduce(pass->exchange, (Reduction){tensor, loss.d_hidden, d_share});
}

void head_loss(Model *model, const Pass *pass, HeadLoss loss) {
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    store_acquire(&model->store, model->head_unit);
    loss.hidden = pass_all_tokens(pass, TYPE_F32, loss.hidden);
    if (tensor_exists(loss.d_hidden))
        train_head(model, pass, loss);
    else
        all_chunks(model, pass, &loss);
    store_release(&model->store, model->head_unit);
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

Tensor head_logits(Model *model, const Pass *pass, Tensor hidden) {
    store_acquire(&model->store, model->head_unit);
    Tensor logits =
        project(model, pass, hidden, scratch(pass, pass->type, hidden.rows, hidden.cols));
    store_release(&model->store, model->head_unit);
    return logits;
}
