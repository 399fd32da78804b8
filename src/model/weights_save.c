#include "model/weights.h"

#include "base/alloc.h"
#include "base/files.h"

#include <math.h>

static const int64_t shard_bytes = 5000000000;

// A tensor to write: a copy of a parameter, or else one that passes through from the source.
typedef struct {
    const Parameter *parameter;
    Copy copy;
    const StoredTensor *passed;
} Origin;

typedef struct {
    Stream *stream;
    NumberType type;
    StoredTensor *tensors;
    Origin *origins;
    int64_t count;
} Output;

static Output output_create(Stream *stream, NumberType type, int64_t most) {
    return (Output){stream, type, alloc_zeroed(most, sizeof(StoredTensor)),
                    alloc_zeroed(most, sizeof(Origin))};
}

static void add_copy(Output *output, char *name, const Parameter *parameter, Copy copy) {
    output->tensors[output->count] =
        (StoredTensor){name, safetensors_dtype(output->type), parameter->shape,
                       shape_count(parameter->shape) * type_size(output->type)};
    output->origins[output->count++] = (Origin){parameter, copy};
}

static bool all_finite(const float *values, int64_t count) {
    int faults = 0;
#pragma omp simd reduction(| : faults)
    for (int64_t i = 0; i < count; i++)
        faults |= !(fabsf(values[i]) < 0x1.FFp127F); // above that, bf16 rounds to infinity
    return !faults;
}

// In the file's order.
static bool download(Origin origin, int64_t first, int64_t count, float *values, Stream *stream,
                     Error *error) {
    int64_t parts = origin.parameter->interleaved;
    if (parts <= 1) {
        op_download(stream, (DownloadArgs){values, parameter_range(origin.parameter, origin.copy,
                                                                   first, count)});
        return stream_wait(stream, error);
    }
    int64_t part_size = shape_count(origin.parameter->shape) / parts;
    int64_t span = size_divide_up(first + count, parts) - first / parts;
    float *spans = alloc_zeroed(parts * span, sizeof *spans);
    for (int64_t part = 0; part < parts; part++)
        op_download(stream,
                    (DownloadArgs){spans + part * span,
                                   parameter_range(origin.parameter, origin.copy,
                                                   part * part_size + first / parts, span)});
    bool ok = stream_wait(stream, error);
    for (int64_t i = first; i < first + count; i++)
        values[i - first] = spans[i % parts * span + i / parts - first / parts];
    free(spans);
    return ok;
}

static bool produce(void *context, int64_t index, int64_t first_byte, int64_t size, void *out,
                    Error *error) {
    const Output *output = context;
    Origin origin = output->origins[index];
    if (origin.passed)
        return stored_tensor_read_bytes(origin.passed, first_byte, size, out, error);
    int64_t count = size / type_size(output->type);
    float *values = output->type == TYPE_F32 ? out : alloc_resize(NULL, count, sizeof *values);
    bool ok = download(origin, first_byte / type_size(output->type), count, values, output->stream,
                       error) &&
              (all_finite(values, count) ||
               fail_runtime(error,
                            "%s is no longer finite, so it was not saved. Lower learning_rate, and "
                            "start again in a new output_dir.",
                            output->tensors[index].name));
    if (values != out) {
        type_convert(out, output->type, values, TYPE_F32, count);
        free(values);
    }
    return ok;
}

// Writes the tensors and frees the output. PEFT reads no shards.
static bool output_write(Output *output, const char *folder, const char *stem, Error *error) {
    TensorSet set = {output->tensors, output->count, produce, output,
                     strcmp(stem, ADAPTER_STEM) == 0 ? 0 : shard_bytes};
    bool ok = tensor_set_write(&set, folder, stem, error);
    for (int64_t i = 0; i < output->count; i++)
        free(output->tensors[i].name);
    free(output->tensors);
    free(output->origins);
    return ok;
}

static void add_unused(Output *output, const Model *model) {
    const ModelSource *source = model->source;
    const TensorFiles *base = source->has_adapter ? &source->adapter_weights : &source->weights;
    bool *unused = weights_unused(model, source->has_adapter);
    for (int64_t i = 0; i < base->count; i++) {
        if (!unused[i])
            continue;
        output->tensors[output->count] = base->tensors[i];
        output->tensors[output->count].name = alloc_string(base->tensors[i].name);
        output->origins[output->count++] = (Origin){.passed = &base->tensors[i]};
    }
    free(unused);
}

static bool copy_generation_config(const char *from, const char *to, Error *error) {
    char *source = path_join(from, "generation_config.json");
    char *target = path_join(to, "generation_config.json");
    bool ok = !path_is_file(source) || file_copy(source, target, error);
    free(source);
    free(target);
    return ok;
}

bool weights_save(const Model *model, Stream *stream, NumberType type, const char *folder,
                  Error *error) {
    const ModelSource *source = model->source;
    Output output = output_create(
        stream, type, model->store.count + source->weights.count + source->adapter_weights.count);
    for (int64_t i = 0; i < model->store.count; i++) {
        const Parameter *parameter = model->store.parameters[i];
        // Under the name that it came with, so that whatever loaded the base loads the result.
        const StoredTensor *stored = weights_find(model, &source->weights, parameter);
        if (parameter->trains)
            add_copy(&output, alloc_string(stored ? stored->name : parameter->name), parameter,
                     COPY_MASTER);
    }
    add_unused(&output, model);
    if (source->has_adapter)
        return output_write(&output, folder, ADAPTER_STEM, error) &&
               adapter_config_write(&source->adapter, &model->adapter_targets, folder, error);
    return output_write(&output, folder, MODEL_STEM, error) &&
           model_config_write(model->config, type_name(type), folder, error) &&
           copy_generation_config(source->folder, folder, error);
}

bool weights_save_optimiser(const Model *model, Stream *stream, const char *folder, Error *error) {
    Output output = output_create(stream, TYPE_F32, 2 * model->store.count);
    for (int64_t i = 0; i < model->store.count; i++) {
        const Parameter *parameter = model->store.parameters[i];
        for (Copy copy = COPY_MEAN; parameter->trains && copy <= COPY_VARIANCE; copy++)
            add_copy(&output, weights_moment_name(parameter, copy), parameter, copy);
    }
    return output_write(&output, folder, OPTIMISER_STEM, error);
}
