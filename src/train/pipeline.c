#include "train/pipeline.h"

#include <string.h>

static Marks marks_of(const Device *device) {
    return (Marks){device_mark(device, MEMORY_INPUTS), device_mark(device, MEMORY_SAVED)};
}

static void go_to(Device *device, Marks marks) {
    device_rewind(device, MEMORY_INPUTS, marks.inputs);
    device_rewind(device, MEMORY_SAVED, marks.saved);
}

void pipeline_forward(Engine *engine, Slot *slot, Goal goal) {
    Model *model = engine->model;
    Group stages = engine->mesh->grid.pipeline;
    Pass *pass = &slot->pass;
    exchange_wait(engine->exchange, slot->handover);
    go_to(engine->device, slot->start);
    *pass = pass_begin(engine->device, engine->exchange, model->type, &slot->batch);
    pass->keeping = !goal.trains ? KEEP_NOTHING : engine->recomputes ? KEEP_INPUTS : KEEP_ALL;
    pass->drops = goal.trains;
    pass->dropout_key = goal.dropout_key;
    pass->balance_weight = goal.balance_weight;
    if (goal.trains && model->sparse_layers > 0) {
        pass->routing = device_take(engine->device, MEMORY_INPUTS, TYPE_F32, model->sparse_layers,
                                    model->config->experts.count + 1);
        op_zero(pass->stream, (ZeroArgs){pass->routing});
    }
    Tensor hidden = model_take_stream(model, pass);
    if (!group_is_first(stages))
        exchange_take_over(engine->exchange, -1, hidden);
    slot->hidden = model_forward(model, pass, &slot->tape, hidden);
    if (!group_is_last(stages))
        slot->handover = exchange_start_handover(engine->exchange, LANE_TO_NEXT, slot->hidden);
}

static Tensor take_loss(const Pipeline *pipeline, Engine *engine, const Slot *slot, Tensor d_hidden,
                        Goal goal) {
    int64_t labels = slot->pass.shape.labels;
    HeadLoss loss = {slot->hidden, device_take(engine->device, MEMORY_INPUTS, TYPE_F32, labels, 1),
                     .d_hidden = d_hidden};
    if (goal.trains) {
        for (int64_t i = 0; pipeline->weights && i < labels; i++)
            pipeline->weights[i] = goal.label_weight;
        loss.weights = device_take(engine->device, MEMORY_INPUTS, TYPE_F32, labels, 1);
        op_upload(engine->stream, (UploadArgs){loss.weights, pipeline->weights});
    }
    head_loss(engine->model, &slot->pass, loss);
    return loss.losses;
}

// A tensor group's ranks all have the same figures, so its first one counts them.
static void add_up(Pipeline *pipeline, Engine *engine, const Slot *slot) {
    const Grid *grid = &engine->mesh->grid;
    // A failure sticks. The other ranks need this one to go on until they all meet.
    if (!stream_wait(engine->stream, &(Error){0}) || !pipeline->sums ||
        !group_is_first(grid->tensor))
        return;
    for (int64_t i = 0; i < pipeline->routing_count; i++)
        pipeline->sums[i] += pipeline->routing[i];
    for (int64_t i = 0; group_is_last(grid->pipeline) && i < slot->pass.shape.labels; i++)
        pipeline->sums[pipeline->routing_count] += pipeline->losses[i];
}

void pipeline_finish(Pipeline *pipeline, Engine *engine, Slot *slot, Goal goal, bool is_final) {
    Group stages = engine->mesh->grid.pipeline;
    Pass *pass = &slot->pass;
    pass->is_final = is_final;
    exchange_wait(engine->exchange, pipeline->handback);
    go_to(engine->device, pipeline->top);
    Tensor d_hidden = goal.trains ? model_take_stream(engine->model, pass) : (Tensor){0};
    Tensor losses = {0};
    if (group_is_last(stages))
        losses = take_loss(pipeline, engine, slot, d_hidden, goal);
    else if (goal.trains)
        exchange_take_over(engine->exchange, +1, d_hidden);

    if (goal.trains)
        model_backward(engine->model, pass, &slot->tape, d_hidden);
    if (goal.trains && !group_is_first(stages))
        pipeline->handback = exchange_start_handover(engine->exchange, LANE_TO_PREVIOUS, d_hidden);
    // Last, since a GPU's driver may block on a download.
    if (tensor_exists(losses))
        op_download(pass->stream, (DownloadArgs){pipeline->losses, losses});
    if (tensor_exists(pass->routing))
        op_download(pass->stream, (DownloadArgs){pipeline->routing, pass->routing});
    add_up(pipeline, engine, slot);
    go_to(engine->device, pipeline->slots[0].start);
}

void pipeline_rehearse(Pipeline *pipeline, Engine *engine, BatchShape worst, int64_t slots,
                       bool trains) {
    *pipeline = (Pipeline){alloc_zeroed(slots, sizeof(Slot)), slots, .worst = worst};
    for (Slot *slot = pipeline->slots; slot < pipeline->slots + slots; slot++) {
        slot->start = marks_of(engine->device);
        slot->batch.shape = worst;
        tape_create(&slot->tape, engine->model);
        pipeline_forward(engine, slot, (Goal){trains});
    }
    pipeline->top = marks_of(engine->device);
    pipeline->routing_count = tensor_count(pipeline->slots->pass.routing);
    pipeline_finish(pipeline, engine, pipeline->slots, (Goal){trains}, true);
}

void pipeline_begin(Pipeline *pipeline) {
    if (!pipeline->sums) { // only now is the worst batch known to fit
        for (int64_t i = 0; i < pipeline->slot_count; i++)
            batch_create(&pipeline->slots[i].batch, pipeline->worst);
        pipeline->weights = alloc_zeroed(pipeline->worst.labels, sizeof(float));
        pipeline->losses = alloc_zeroed(pipeline->worst.labels, sizeof(float));
        pipeline->routing = alloc_zeroed(pipeline->routing_count, sizeof(float));
        pipeline->sums = alloc_zeroed(pipeline->routing_count + 1, sizeof(double));
    }
    memset(pipeline->sums, 0, (pipeline->routing_count + 1) * sizeof(double));
}

void pipeline_free(Pipeline *pipeline) {
    for (int64_t i = 0; i < pipeline->slot_count; i++) {
        batch_free(&pipeline->slots[i].batch);
        tape_free(&pipeline->slots[i].tape);
    }
    free(pipeline->slots);
    free(pipeline->weights);
    free(pipeline->losses);
    free(pipeline->routing);
    free(pipeline->sums);
    *pipeline = (Pipeline){0};
}
