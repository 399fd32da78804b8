// Builds a model, and walks its blocks forward and backward.
#include "model/model.h"

#include "base/alloc.h"

Model *model_create(const ModelSource *source, NumberType type, bool trains, Error *error) {
    Model *model = alloc_zeroed(1, sizeof *model);
    *model = (Model){.source = source,
                     .config = &source->config,
                     .type = type,
                     .branch_count = BLOCK_LAYERS * source->config.layers};
    model->branches = alloc_zeroed(model->branch_count, sizeof *model->branches);
    Builder builder = {&model->store, source, model->config, type, trains};
    architecture_declare(model, &builder);
    builder_list_targets(&builder, &model->adapter_targets);
    bool ok = builder_check_targets(&builder, error);
    builder_free(&builder);
    if (ok)
        return model;
    model_free(model);
    return NULL;
}

void model_lay_out(Model *model, Device *device, int64_t positions) {
    store_lay_out(&model->store, device);
    model->rotary =
        device_take(device, MEMORY_INPUTS, TYPE_F32, positions, model->config->rotary.channels);
}

void model_free(Model *model) {
    if (!model)
        return;
    for (int64_t i = 0; i < model->branch_count; i++) {
        free(model->branches[i].layer->inner);
        free(model->branches[i].layer);
    }
    free(model->branches);
    store_free(&model->store);
    string_list_free(&model->adapter_targets.modules);
    string_list_free(&model->adapter_targets.parameters);
    free(model);
}

void tape_create(Tape *tape, const Model *model) {
    tape->count = model->branch_count;
    tape->inputs = alloc_zeroed(tape->count, sizeof *tape->inputs);
    tape->states = alloc_zeroed(tape->count, sizeof *tape->states);
    for (int64_t i = 0; i < tape->count; i++)
        tape->states[i] = alloc_zeroed(1, model->branches[i].layer->state_size);
}

void tape_reserve_cache(Tape *tape, const Model *model, Device *device, int64_t tokens) {
    for (int64_t i = 0; i < tape->count; i++) {
        const Layer *layer = model->branches[i].layer;
        if (layer->reserve_cache)
            layer->reserve_cache(layer, device, model->type, tokens, tape->states[i]);
    }
}

void tape_free(Tape *tape) {
    for (int64_t i = 0; i < tape->count; i++)
        free(tape->states[i]);
    free(tape->states);
    free(tape->inputs);
    *tape = (Tape){0};
}

static Tensor take_stream(const Model *model, const Pass *pass, MemoryPart part) {
    return device_take(pass->device, part, TYPE_F32, pass->shape.tokens, model->config->hidden);
}

// next = hidden + layer(norm(hidden)). `next` may be `hidden`, or absent if only the tape is
// wanted.
static void branch_forward(const Model *model, const Pass *pass, Tape *tape, int64_t index,
                           Tensor hidden, Tensor next) {
    const Branch *branch = &model->branches[index];
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor x = pass_scratch(pass, hidden.cols);
    Tensor y = tensor_exists(next) ? take_stream(model, pass, MEMORY_SCRATCH) : next;
    tape->inputs[index] = hidden;
    norm_forward(&branch->norm, pass, hidden, x);
    branch->layer->forward(branch->layer, pass, x, y, tape->states[index]);
    if (tensor_exists(next))
        op_add(pass->stream, (AddArgs){next, hidden, y});
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

static void branch_backward(const Model *model, const Pass *pass, const Tape *tape, int64_t index,
                            Tensor d_hidden) {
    const Branch *branch = &model->branches[index];
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor x = pass_scratch(pass, d_hidden.cols);
    Tensor d_x = pass_scratch(pass, d_hidden.cols);
    Tensor d_y = d_hidden;
    if (pass->type != d_hidden.type) {
        d_y = pass_scratch(pass, d_hidden.cols);
        op_add(pass->stream, (AddArgs){.out = d_y, .x = d_hidden});
    }
    norm_forward(&branch->norm, pass, tape->inputs[index], x);
    branch->layer->backward(branch->layer, pass, x, d_y, d_x, tape->states[index]);
    norm_backward(&branch->norm, pass, tape->inputs[index], d_x, d_hidden, true);
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

Tensor model_forward(Model *model, const Pass *pass, Tape *tape) {
    Tensor hidden = take_stream(model, pass, MEMORY_SAVED);
    store_acquire(&model->store, EMBEDDING_UNIT);
    op_gather_rows(pass->stream,
                   (GatherRowsArgs){hidden, parameter_value(model->embedding), pass->ids});
    if (model->position_embedding)
        op_gather_rows(pass->stream,
                       (GatherRowsArgs){hidden, parameter_value(model->position_embedding),
                                        pass->positions, .accumulate = true});
    store_release(&model->store, EMBEDDING_UNIT);
    for (int block = 0; block < model->config->layers; block++) {
        store_acquire(&model->store, FIRST_BLOCK_UNIT + block);
        for (int i = 0; i < BLOCK_LAYERS; i++) {
            bool keeps = pass->keeping == KEEP_ALL || (pass->keeping == KEEP_INPUTS && i == 0);
            Tensor next = keeps ? take_stream(model, pass, MEMORY_SAVED) : hidden;
            branch_forward(model, pass, tape, block * BLOCK_LAYERS + i, hidden, next);
            hidden = next;
        }
        store_release(&model->store, FIRST_BLOCK_UNIT + block);
    }
    return hidden;
}

static void recompute_block(const Model *model, const Pass *pass, Tape *tape, int64_t first) {
    Pass again = *pass;
    again.keeping = KEEP_ALL;
    again.routing = (Tensor){0};
    Tensor hidden = tape->inputs[first];
    for (int i = 0; i < BLOCK_LAYERS; i++) {
        Tensor next = i + 1 < BLOCK_LAYERS ? take_stream(model, pass, MEMORY_SAVED) : (Tensor){0};
        branch_forward(model, &again, tape, first + i, hidden, next);
        hidden = next;
    }
}

static void embedding_backward(const Pass *pass, const Parameter *table, Tensor indices,
                               Tensor d_hidden, int64_t skipped) {
    if (table && table->trains)
        op_scatter_rows(pass->stream, (ScatterRowsArgs){parameter_gradient(table), d_hidden,
                                                        indices, (int32_t)skipped});
}

void model_backward(Model *model, const Pass *pass, Tape *tape, Tensor d_hidden) {
    for (int block = (int)model->config->layers - 1; block >= 0; block--) {
        int64_t mark = device_mark(pass->device, MEMORY_SAVED);
        store_acquire(&model->store, FIRST_BLOCK_UNIT + block);
        if (pass->keeping == KEEP_INPUTS)
            recompute_block(model, pass, tape, block * BLOCK_LAYERS);
        for (int i = BLOCK_LAYERS - 1; i >= 0; i--)
            branch_backward(model, pass, tape, block * BLOCK_LAYERS + i, d_hidden);
        store_release(&model->store, FIRST_BLOCK_UNIT + block);
        device_rewind(pass->device, MEMORY_SAVED, mark);
    }
    store_acquire(&model->store, EMBEDDING_UNIT);
    embedding_backward(pass, model->embedding, pass->ids, d_hidden, model->config->pad_token);
    embedding_backward(pass, model->position_embedding, pass->positions, d_hidden, -1);
    store_release(&model->store, EMBEDDING_UNIT);
}
