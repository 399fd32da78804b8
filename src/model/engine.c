#include "model/engine.h"

#include "base/alloc.h"
#include "base/console.h"
#include "model/weights.h"

// For the program, the libraries' code and buffers, and the blocks in which files are copied.
static const int64_t host_reserve = 192 << 20;

typedef struct {
    bool bf16, recompute;
} Layout;

static bool allows(Switch setting, bool value) {
    return setting == SWITCH_AUTO || (setting == SWITCH_ON) == value;
}

static bool rehearse(Engine *engine, const ModelSource *source, const EngineWork *work,
                     Layout layout, Error *error) {
    tape_free(&engine->tape);
    model_free(engine->model);
    device_forget(engine->device);
    engine->recomputes = layout.recompute;
    engine->model = model_create(source, layout.bf16 ? TYPE_BF16 : TYPE_F32, work->trains, error);
    if (!engine->model)
        return false;
    tape_create(&engine->tape, engine->model);
    model_lay_out(engine->model, engine->device, work->positions);
    work->rehearse(engine, work->context);
    return true;
}

static void print_memory(const Engine *engine) {
    for (MemoryPart part = 0; part < MEMORY_PARTS; part++)
        if (device_part_bytes(engine->device, part) > 0)
            console_print("  %-20s %12s", memory_part_name(part),
                          label_bytes(device_part_bytes(engine->device, part)).text);
    console_print("  %-20s %12s of %s available", "total",
                  label_bytes(device_total_bytes(engine->device)).text,
                  label_bytes(engine->budget).text);
}

static bool refuse(const Engine *engine, const Settings *settings, const EngineWork *work,
                   Error *error) {
    const Device *device = engine->device;
    int64_t weights = device_part_bytes(device, MEMORY_WEIGHTS);
    int64_t training = device_part_bytes(device, MEMORY_MASTER_WEIGHTS) +
                       device_part_bytes(device, MEMORY_GRADIENTS) +
                       device_part_bytes(device, MEMORY_OPTIMISER);
    console_print("memory");
    print_memory(engine);
    error_set(error, ERROR_INPUT,
              "this does not fit in memory: it needs at least %s, and %s is available%s. Remedies:",
              label_bytes(device_total_bytes(device)).text, label_bytes(engine->budget).text,
              engine->budget == settings->max_memory ? " under max_memory" : "");
    if (work->trains && !engine->model->source->has_adapter && weights < engine->budget)
        error_append(error, " use_peft (LoRA), which needs no gradients or optimiser state for the "
                            "model's weights;");
    if (work->trains && work->recompute == SWITCH_OFF && weights + training < engine->budget)
        error_append(error, " gradient_checkpointing;");
    if (work->bf16 == SWITCH_OFF)
        error_append(error, " bf16;");
    if (weights + training < engine->budget)
        error_append(error, work->trains ? " a smaller per_device_train_batch_size with more "
                                           "gradient_accumulation_steps; a lower max_length;"
                                         : " a smaller batch or fewer tokens;");
    error_append(error, " a smaller model; a machine or job with more memory.");
    return false;
}

bool engine_plan(Engine *engine, const ModelSource *source, const Settings *settings,
                 EngineWork work, Error *error) {
    *engine = (Engine){.device = device_open(settings->device, settings_threads(settings), error)};
    if (!engine->device)
        return false;
    engine->stream = device_stream(engine->device);
    engine->budget = size_max(device_free_bytes(engine->device) - host_reserve, 0);
    if (settings->max_memory > 0)
        engine->budget = size_min(engine->budget, settings->max_memory);
    bool faster = device_has_bf16(engine->device);
    const Layout layouts[] = {{faster, false}, {faster, true}, {!faster, false}, {!faster, true}};
    Layout smallest = layouts[0];
    int64_t fewest_bytes = INT64_MAX;
    for (int i = 0; i < COUNT_OF(layouts); i++) {
        if (!allows(work.bf16, layouts[i].bf16) ||
            !allows(work.trains ? work.recompute : SWITCH_OFF, layouts[i].recompute))
            continue;
        if (!rehearse(engine, source, &work, layouts[i], error))
            return false;
        int64_t bytes = device_total_bytes(engine->device);
        if (bytes <= engine->budget)
            return weights_check(engine->model, error);
        if (bytes < fewest_bytes) {
            fewest_bytes = bytes;
            smallest = layouts[i];
        }
    }
    return rehearse(engine, source, &work, smallest, error) &&
           refuse(engine, settings, &work, error);
}

static void print_kinds(const Model *model) {
    const ParameterStore *store = &model->store;
    StringList kinds = {0};
    for (int64_t i = 0; i < store->count; i++) {
        const char *kind = store->parameters[i]->kind;
        if (string_list_has(&kinds, kind))
            continue;
        string_list_add(&kinds, kind);
        console_print("  %-20s %16s %16s trained", kind,
                      label_count(store_count(store, kind, false)).text,
                      label_count(store_count(store, kind, true)).text);
    }
    string_list_free(&kinds);
    if (model->sparse_layers > 0 && store_count(store, ROUTED_EXPERTS, true) == 0)
        console_notice(
            "the routed experts don't train. To adapt them, set lora_target_parameters to "
            "experts.gate_up_proj,experts.down_proj.");
}

void engine_describe(const Engine *engine) {
    const Model *model = engine->model;
    int64_t trained = store_count(&model->store, NULL, true);
    console_print("model    %s%s, %s parameters, %s of them trained", model->config->model_type,
                  model->source->has_adapter ? " with LoRA" : "",
                  label_count(store_count(&model->store, NULL, false)).text,
                  label_count(trained).text);
    if (trained > 0)
        print_kinds(model);
    console_print("kernels  %s", device_description(engine->device));
    console_print("memory   bf16 %s%s, gradient_checkpointing %s",
                  model->type == TYPE_BF16 ? "on" : "off",
                  model->type == TYPE_BF16 && !device_has_bf16(engine->device)
                      ? " (stored as bf16, multiplied in float32)"
                      : "",
                  engine->recomputes ? "on" : "off");
    print_memory(engine);
}

bool engine_start(Engine *engine, uint64_t seed, bool frozen_only, Error *error) {
    if (!device_commit(engine->device, error)) {
        error->kind = ERROR_INPUT;
        error_append(error, ". Set max_memory to what this machine really gives.");
        return false;
    }
    return weights_load(engine->model, engine->stream, seed, frozen_only, error);
}

void engine_close(Engine *engine) {
    tape_free(&engine->tape);
    model_free(engine->model);
    device_close(engine->device);
    *engine = (Engine){0};
}
