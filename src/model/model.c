// Builds a model, and walks its blocks forward and backward.
#include "model/model.h"

#include "base/alloc.h"

Model *model_create(const ModelSource *source, Exchange *exchange, ModelShare share,
                    NumberType type, bool trains, Error *error) {
    Model *model = alloc_zeroed(1, sizeof *model);
    *model =
        (Model){.source = source,
                .config = &source->config,
                .type = type,
                .branch_count = BLOCK_LAYERS * source->config.layers,
                .slabs = share.slabs,
                .first_branch_unit = RESIDENT_UNIT + 1 + share.slabs,
                .stage = {BLOCK_LAYERS * share.blocks.first, BLOCK_LAYERS * share.blocks.count}};
    store_create(&model->store, exchange,
                 model->first_branch_unit + (int)model->branch_count + share.slabs);
    model->branches = alloc_zeroed(model->branch_count, sizeof *model->branches);
    Builder builder = {&model->store, source, model->config, type, trains, share.four_bits};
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
    tape_free(tape);
    tape->count = model->branch_count;
    tape->inputs = alloc_zeroed(tape->count, sizeof *tape->inputs);
    tape->states = alloc_zeroed(tape->count, sizeof *tape->states);
    for (int64_t i = model->stage.first; i < span_end(model->stage); i++)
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

Tensor model_take_stream(const Model *model, const Pass *pass) {
    return device_take(pass->device, MEMORY_SAVED, TYPE_F32,
                       group_share(pass->grid->tensor, pass->shape.tokens).count,
                       model->config->hidden);
}

static Tensor take_all_tokens(const Model *model, const Pass *pass) {
    return device_take(pass->device, MEMORY_SCRATCH, TYPE_F32, pass->shape.tokens,
                       model->config->hidden);
}

static int unit_of(const Model *model, int64_t branch) {
    return span_has(model->stage, branch) ? model->first_branch_unit + (int)branch : NO_UNIT;
}

// A layer's input: all tokens, each normed by the rank that has it.
static Tensor normed_input(const Branch *branch, const Pass *pass, Tensor hidden) {
    Tensor x = pass_scratch(pass, hidden.cols);
    norm_forward(&branch->norm, pass, hidden, group_part(pass->grid->tensor, x));
    exchange_gather(pass->exchange, pass->grid->tensor, x);
    return x;
}

// next = hidden + layer(norm(hidden)). `next` may be `hidden`, or absent if only the tape is
// wanted.
static void branch_forward(const Model *model, const Pass *pass, Tape *tape, int64_t index,
                           Tensor hidden, Tensor next) {
    const Branch *branch = &model->branches[index];
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor x = normed_input(branch, pass, hidden);
    Tensor y = tensor_exists(next) ? take_all_tokens(model, pass) : next;
    tape->inputs[index] = hidden;
    branch->layer->forward(branch->layer, pass, x, y, tape->states[index]);
    if (tensor_exists(next))
        exchange_reduce(pass->exchange, (Reduction){pass->grid->tensor, y, next, hidden});
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

static void branch_backward(const Model *model, const Pass *pass, const Tape *tape, int64_t index,
                            Tensor d_hidden) {
    const Branch *branch = &model->branches[index];
    Group tensor = pass->grid->tensor;
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor d_y = pass_all_tokens(pass, pass->type, d_hidden);
    Tensor x = normed_input(branch, pass, tape->inputs[index]);
    bool goes_on = index > 0 || model->embedding.first->trains || branch->norm.weight->trains;
    Tensor d_x = goes_on ? pass_scratch(pass, d_hidden.cols) : (Tensor){0};
    branch->layer->backward(branch->layer, pass, x, d_y, d_x, tape->states[index]);
    if (goes_on && tensor.size > 1) {
        Tensor sum =
            device_take(pass->device, MEMORY_SCRATCH, TYPE_F32, d_hidden.rows, d_hidden.cols);
        exchange_reduce(pass->exchange, (Reduction){tensor, d_x, sum});
        d_x = sum;
    }
    if (goes_on)
        norm_backward(&branch->norm, pass, tape->inputs[index], d_x, d_hidden, true);
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

Tensor model_forward(Model *model, const Pass *pass, Tape *tape, Tensor hidden) {
    if (group_is_first(pass->grid->pipeline))
        embedding_forward(model, pass, hidden);
    for (int64_t i = model->stage.first; i < span_end(model->stage); i++) {
        bool keeps = pass->keeping == KEEP_ALL ||
                     (keeping_recomputes(pass->keeping) && i % BLOCK_LAYERS == 0);
        Tensor next = keeps ? model_take_stream(model, pass) : hidden;
        store_acquire(&model->store, unit_of(model, i));
        store_prefetch(&model->store, i + 1 == model->branch_count ? model->head.first_unit
                                                                   : unit_of(model, i + 1));
        branch_forward(model, pass, tape, i, hidden, next);
        store_release(&model->store, unit_of(model, i));
        hidden = next;
    }
    return hidden;
}

// Leaves the block's branches acquired.
static void recompute_block(Model *model, const Pass *pass, Tape *tape, int64_t first) {
    Pass again = *pass;
    again.keeping = KEEP_ALL;
    again.has_attention = pass->keeping == KEEP_ATTENTION;
    again.routing = (Tensor){0};
    Tensor hidden = tape->inputs[first];
    for (int64_t i = first; i < first + BLOCK_LAYERS; i++) {
        bool is_last = i + 1 == first + BLOCK_LAYERS;
        Tensor next = is_last ? (Tensor){0} : model_take_stream(model, pass);
        store_acquire(&model->store, unit_of(model, i));
        store_prefetch(&model->store, is_last ? NO_UNIT : unit_of(model, i + 1));
        branch_forward(model, &again, tape, i, hidden, next);
        hidden = next;
    }
}

int model_first_backward_unit(const Model *model, const Pass *pass, int64_t end) {
    return unit_of(model, end - (keeping_recomputes(pass->keeping) ? BLOCK_LAYERS : 1));
}

static void block_backward(Model *model, const Pass *pass, Tape *tape, int64_t first,
                           Tensor d_hidden) {
    ParameterStore *store = &model->store;
    int64_t mark = device_mark(pass->device, MEMORY_SAVED);
    if (keeping_recomputes(pass->keeping))
        recompute_block(model, pass, tape, first);
    for (int64_t i = first + BLOCK_LAYERS - 1; i >= first; i--) {
        if (!keeping_recomputes(pass->keeping))
            store_acquire(store, unit_of(model, i));
        store_prefetch(store, i > first ? unit_of(model, i - 1)
                                        : model_first_backward_unit(model, pass, first));
        store_open_gradients(store, unit_of(model, i));
        branch_backward(model, pass, tape, i, d_hidden);
        store_close_gradients(store, unit_of(model, i), pass->is_final);
        store_release(store, unit_of(model, i));
    }
    device_rewind(pass->device, MEMORY_SAVED, mark);
}

void model_backward(Model *model, const Pass *pass, Tape *tape, Tensor d_hidden) {
    for (int64_t end = span_end(model->stage); end > model->stage.first; end -= BLOCK_LAYERS)
        block_backward(model, pass, tape, end - BLOCK_LAYERS, d_hidden);
    if (group_is_first(pass->grid->pipeline) && model->embedding.first->trains)
        embedding_backward(model, pass, d_hidden);
    store_close_gradients(&model->store, RESIDENT_UNIT, pass->is_final);
}
