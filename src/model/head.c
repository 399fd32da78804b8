// The final norm and the head, fused with the loss, so that the full logits never exist.
//
// A row's softmax needs all of its logits. Tensor ranks swap summaries of theirs for each chunk of
// rows. Slabs aren't there at the same time, so a first pass over them only takes the summaries.
#include "model/model.h"

enum { CHUNK_ROWS = 256, MOST_CHUNKS_JOINED = 4 };

// Each has a row for each label, but the summaries, which have two columns.
typedef struct {
    Model *model;
    const Pass *pass;
    HeadLoss loss;
    Tensor normed, d_normed, summaries;
    int64_t chunk_rows;
} Head;

static Tensor scratch(const Pass *pass, NumberType type, int64_t rows, int64_t cols) {
    return device_take(pass->device, MEMORY_SCRATCH, type, rows, cols);
}

static Tensor project(const Pass *pass, Slab slab, Tensor normed) {
    Tensor logits = scratch(pass, TYPE_F32, normed.rows, slab.words.count);
    op_matmul(pass->stream, (MatmulArgs){logits, normed, parameter_value(slab.weights),
                                         .b_transposed = true, .scale = 1});
    return logits;
}

static Span chunk_at(const Head *head, int64_t first) {
    return span_overlap((Span){first, head->chunk_rows}, (Span){0, head->normed.rows});
}

static Tensor rows_of(Tensor tensor, Span chunk) {
    return tensor_rows(tensor, chunk.first, chunk.count);
}

static Tensor summaries_of(Tensor summaries, Span chunk) {
    return tensor_cols(summaries, 2 * chunk.first, 2 * chunk.count);
}

static void summarise_slabs(Head *head) {
    const Pass *pass = head->pass;
    Model *model = head->model;
    Group tensor = pass->grid->tensor;
    head->summaries = scratch(pass, TYPE_F32, tensor.size * model->slabs, 2 * head->normed.rows);
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    for (int i = 0; i < model->slabs; i++) {
        Slab slab = table_slab(model->head, i);
        Tensor own = tensor_rows(group_part(tensor, head->summaries), i, 1);
        store_acquire(&model->store, slab.unit);
        store_prefetch(&model->store, i + 1 < model->slabs ? slab.unit + 1 : NO_UNIT);
        for (Span chunk = chunk_at(head, 0); chunk.count > 0;
             chunk = chunk_at(head, span_end(chunk))) {
            op_summarise_logits(pass->stream, (SummariseLogitsArgs){
                                                  summaries_of(own, chunk),
                                                  project(pass, slab, rows_of(head->normed, chunk)),
                                                  rows_of(pass->targets, chunk), slab.words.first});
            device_rewind(pass->device, MEMORY_SCRATCH, mark);
        }
        store_release(&model->store, slab.unit);
    }
    exchange_gather(pass->exchange, tensor, head->summaries);
}

static Tensor summarise_chunk(const Pass *pass, const CrossEntropyArgs *args) {
    Group tensor = pass->grid->tensor;
    Tensor summaries = scratch(pass, TYPE_F32, tensor.size, 2 * args->logits.rows);
    op_summarise_logits(pass->stream,
                        (SummariseLogitsArgs){group_part(tensor, summaries), args->logits,
                                              args->targets, args->first_class});
    exchange_gather(pass->exchange, tensor, summaries);
    return summaries;
}

static void chunk_loss(const Head *head, Slab slab, Span chunk, bool accumulate) {
    const Pass *pass = head->pass;
    Tensor normed = rows_of(head->normed, chunk);
    CrossEntropyArgs args = {.logits = project(pass, slab, normed),
                             .targets = rows_of(pass->targets, chunk),
                             .losses = rows_of(head->loss.losses, chunk),
                             .first_class = slab.words.first};
    if (tensor_exists(head->summaries))
        args.summaries = summaries_of(head->summaries, chunk);
    else if (pass->grid->tensor.size > 1)
        args.summaries = summarise_chunk(pass, &args);
    if (!tensor_exists(head->d_normed)) {
        op_cross_entropy(pass->stream, args);
        return;
    }
    args.weights = rows_of(head->loss.weights, chunk);
    args.d_logits = scratch(pass, pass->type, chunk.count, slab.words.count);
    op_cross_entropy(pass->stream, args);
    if (slab.weights->trains)
        op_matmul(pass->stream,
                  (MatmulArgs){parameter_gradient(slab.weights), args.d_logits, normed,
                               .a_transposed = true, .accumulate = true, .scale = 1});
    op_matmul(pass->stream,
              (MatmulArgs){rows_of(head->d_normed, chunk), args.d_logits,
                           parameter_value(slab.weights), .accumulate = accumulate, .scale = 1});
}

static void slab_loss(const Head *head, int index) {
    const Pass *pass = head->pass;
    Model *model = head->model;
    ParameterStore *store = &model->store;
    Slab slab = table_slab(model->head, index);
    bool trains = tensor_exists(head->d_normed);
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    store_acquire(store, slab.unit);
    if (trains) {
        store_prefetch(store, index > 0
                                  ? slab.unit - 1
                                  : model_first_backward_unit(model, pass, model->branch_count));
        store_open_gradients(store, slab.unit);
    }
    for (Span chunk = chunk_at(head, 0); chunk.count > 0; chunk = chunk_at(head, span_end(chunk))) {
        chunk_loss(head, slab, chunk, index + 1 < model->slabs);
        device_rewind(pass->device, MEMORY_SCRATCH, mark);
    }
    bool embedding_follows = model->config->tied_head && pass->grid->pipeline.size == 1;
    if (trains)
        store_close_gradients(store, slab.unit, pass->is_final && !embedding_follows);
    store_release(store, slab.unit);
}

static void norm_and_scatter_backward(const Head *head, Tensor labelled) {
    const Pass *pass = head->pass;
    Group tensor = pass->grid->tensor;
    Tensor d_all = tensor.size > 1 ? scratch(pass, TYPE_F32, pass->shape.tokens, labelled.cols)
                                   : head->loss.d_hidden;
    store_open_gradients(&head->model->store, RESIDENT_UNIT); // the backward pass's end closes it
    norm_backward(&head->model->head_norm, pass, labelled, head->d_normed, head->d_normed, false);
    op_zero(pass->stream, (ZeroArgs){d_all});
    op_scatter_rows(pass->stream, (ScatterRowsArgs){d_all, head->d_normed, pass->label_rows, -1});
    if (tensor.size > 1)
        exchange_reduce(pass->exchange, (Reduction){tensor, d_all, head->loss.d_hidden});
}

void head_loss(Model *model, const Pass *pass, HeadLoss loss) {
    bool trains = tensor_exists(loss.d_hidden);
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor labelled = scratch(pass, TYPE_F32, pass->shape.labels, loss.hidden.cols);
    Head head = {model, pass, loss, scratch(pass, pass->type, labelled.rows, labelled.cols),
                 .chunk_rows = CHUNK_ROWS * size_min(model->slabs, MOST_CHUNKS_JOINED)};
    if (trains)
        head.d_normed = scratch(pass, TYPE_F32, labelled.rows, labelled.cols);
    int64_t before_gathering = device_mark(pass->device, MEMORY_SCRATCH);
    op_gather_rows(
        pass->stream,
        (GatherRowsArgs){labelled, pass_all_tokens(pass, TYPE_F32, loss.hidden), pass->label_rows});
    device_rewind(pass->device, MEMORY_SCRATCH, before_gathering);
    store_acquire(&model->store, RESIDENT_UNIT);
    norm_forward(&model->head_norm, pass, labelled, head.normed);
    if (model->slabs > 1)
        summarise_slabs(&head);
    // The last slab is still there, and with the summaries any one gives the losses.
    for (int i = model->slabs - 1; i >= (trains ? 0 : model->slabs - 1); i--)
        slab_loss(&head, i);
    if (trains)
        norm_and_scatter_backward(&head, labelled);
    store_release(&model->store, RESIDENT_UNIT);
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

Tensor head_logits(Model *model, const Pass *pass, Tensor hidden) {
    Slab slab = table_slab(model->head, 0);
    Tensor normed = scratch(pass, pass->type, hidden.rows, hidden.cols);
    store_acquire(&model->store, RESIDENT_UNIT);
    store_acquire(&model->store, slab.unit);
    norm_forward(&model->head_norm, pass, hidden, normed);
    Tensor logits = project(pass, slab, normed);
    store_release(&model->store, slab.unit);
    store_release(&model->store, RESIDENT_UNIT);
    return logits;
}
