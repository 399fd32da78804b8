#include "deliver/merging.h"

#include "base/console.h"
#include "base/files.h"
#include "deliver/merged.h"
#include "deliver/pieces.h"
#include "deliver/stops.h"
#include "formats/gguf/blocks.h"

#include <math.h>

enum { PIECE = 1 << 14 }; // elements

// Sums over the weights that the adapter changes.
typedef struct {
    double change_squares, error_squares;
    int64_t changed, unchanged;
} Rounding;

typedef struct {
    const Settings *settings;
    MergedModel model;
    Codec codec;
    StoredTensor *outputs;
    Rounding rounding;
    Progress progress;
} Merger;

// A stretch of one tensor on its way to the file.
typedef struct {
    Merger *merger;
    const MergedTensor *tensor;
    BlockType type;
    int64_t first;
    uint8_t *out;
    Rounding *roundings; // for each piece, so that the sums don't depend on the threads
} Stretch;

static bool merge_piece(void *context, Span piece, Error *error) {
    const Stretch *stretch = context;
    const MergedTensor *tensor = stretch->tensor;
    uint8_t *out = stretch->out + blocks_size(stretch->type, piece.first - stretch->first);
    float *base = alloc_zeroed(3 * piece.count, sizeof *base);
    float *change = base + piece.count;
    float *sums = change + piece.count;
    bool ok = stored_tensor_read(tensor->base, piece.first, piece.count, TYPE_F32, base, error);
    if (tensor->a)
        merged_change(&stretch->merger->model, tensor, piece, change);
    for (int64_t i = 0; i < piece.count; i++)
        sums[i] = base[i] + change[i];
    ok = ok &&
         pieces_check_range(sums, piece.count, stretch->type == BLOCK_F16, tensor->name, error);
    blocks_encode(stretch->type, sums, NULL, piece.count, out);
    Rounding rounding = {0};
    if (tensor->a)
        blocks_decode(stretch->type, out, piece.count, sums);
    for (int64_t i = 0; tensor->a && i < piece.count; i++) {
        double miss = (double)sums[i] - base[i] - change[i];
        rounding.change_squares += (double)change[i] * change[i];
        rounding.error_squares += miss * miss;
        rounding.changed += change[i] != 0;
        rounding.unchanged += change[i] != 0 && sums[i] == base[i];
    }
    stretch->roundings[(piece.first - stretch->first) / PIECE] = rounding;
    free(base);
    return ok;
}

static bool produce(void *context, int64_t index, int64_t first_byte, int64_t size, void *out,
                    Error *error) {
    static const BlockType block_types[] = {
        [TYPE_F32] = BLOCK_F32, [TYPE_BF16] = BLOCK_BF16, [TYPE_F16] = BLOCK_F16};
    Merger *merger = context;
    const MergedTensor *tensor = &merger->model.tensors[index];
    NumberType type = TYPE_F32;
    progress_show(&merger->progress, (double)index / (double)merger->model.count, false, "merging");
    if (!stored_tensor_type(&merger->outputs[index], &type) ||
        (!tensor->a && strcmp(merger->outputs[index].dtype, tensor->base->dtype) == 0))
        return stored_tensor_read_bytes(tensor->base, first_byte, size, out, error);
    Span elements = {first_byte / type_size(type), size / type_size(type)};
    int64_t pieces = size_divide_up(elements.count, PIECE);
    Stretch stretch = {merger,         tensor, block_types[type],
                       elements.first, out,    alloc_zeroed(pieces, sizeof(Rounding))};
    bool ok = merged_prepare(&merger->model, tensor, error) &&
              pieces_run(elements, PIECE, settings_threads(merger->settings), merge_piece, &stretch,
                         error);
    for (const Rounding *part = stretch.roundings; part < stretch.roundings + pieces; part++) {
        merger->rounding.change_squares += part->change_squares;
        merger->rounding.error_squares += part->error_squares;
        merger->rounding.changed += part->changed;
        merger->rounding.unchanged += part->unchanged;
    }
    free(stretch.roundings);
    return ok;
}

// Returns the type that the config will name.
static NumberType describe_outputs(Merger *merger) {
    const MergedModel *model = &merger->model;
    const TensorFiles *base = &model->source.weights;
    bool is_given = settings_given(merger->settings, "save_dtype");
    NumberType chosen = TYPE_F32;
    while (is_given && strcmp(type_name(chosen), merger->settings->save_dtype) != 0)
        chosen++;
    if (!is_given)
        stored_tensor_type(&base->tensors[model->embedding - model->tensors], &chosen);
    merger->outputs = alloc_zeroed(model->count, sizeof *merger->outputs);
    for (int64_t i = 0; i < model->count; i++) {
        const MergedTensor *tensor = &model->tensors[i];
        const StoredTensor *own = i < base->count ? &base->tensors[i] : tensor->base;
        StoredTensor *output = &merger->outputs[i];
        *output = (StoredTensor){(char *)tensor->name, own->dtype, own->shape, own->bytes};
        if (i >= base->count || (is_given && (tensor->a || !tensor->is_unused) &&
                                 stored_tensor_type(own, &(NumberType){0}))) {
            output->dtype = safetensors_dtype(chosen);
            output->bytes = shape_count(own->shape) * type_size(chosen);
        }
    }
    return chosen;
}

static bool is_same_place(const char *path, const char *other) {
    char *first = path_absolute(path);
    char *second = path_absolute(other);
    bool same = strcmp(first, second) == 0;
    free(first);
    free(second);
    return same;
}

// Also where the model's files are links into it.
static bool holds_input(const char *folder, const ModelSource *source) {
    bool holds =
        is_same_place(folder, source->folder) || folder_has_file(folder, ADAPTER_CONFIG_FILE);
    for (int64_t i = 0; !holds && !source->is_gguf && i < source->weights.shard_count; i++) {
        char *parent = path_absolute(source->weights.shards[i].path);
        *strrchr(parent, '/') = 0;
        holds = *parent && is_same_place(folder, parent);
        free(parent);
    }
    return holds;
}

static bool choose_folder(const Settings *settings, const ModelSource *source, const char **folder,
                          Error *error) {
    if (!source->has_adapter)
        return fail_input(
            error,
            "%s is a whole model, so there is nothing to merge. Name a LoRA run's folder in "
            "model_name_or_path, or an adapter in adapter_name_or_path.",
            source->folder);
    *folder = settings->output;
    if (!*folder && settings_given(settings, "output_dir") &&
        !is_same_place(settings->output_dir, source->adapter_folder))
        *folder = settings->output_dir;
    if (!*folder || !**folder)
        return fail_input(
            error, "output is missing. Name a new folder for the merged model with --output.");
    if (path_is_file(*folder))
        return fail_input(error, "output: %s is a file. Name a folder; firn export writes a GGUF.",
                          *folder);
    return !holds_input(*folder, source) ||
           fail_input(error,
                      "output: %s holds the base model or an adapter, which merge never "
                      "overwrites. Name a new folder.",
                      *folder);
}

static bool copy_present(const char *from, const char *to, const char *const *names, Error *error) {
    bool ok = true;
    for (; ok && *names; names++) {
        char *source = path_join(from, *names);
        char *target = path_join(to, *names);
        ok = !path_is_file(source) || file_copy(source, target, error);
        free(source);
        free(target);
    }
    return ok;
}

// So that transformers stops where training taught the model to.
static bool write_stops(const Merger *merger, const char *folder, Error *error) {
    const ModelSource *source = &merger->model.source;
    json_t *config = json_folder_read(source->folder, GENERATION_CONFIG, &(Error){0});
    json_t *stops = stops_list(source, &merger->codec, merger->codec.template);
    const json_t *known = json_object_get(config, "eos_token_id");
    bool ok = true;
    if (json_array_size(stops) > (json_is_integer(known) ? 1 : json_array_size(known))) {
        config = config ? config : json_object();
        json_object_set(config, "eos_token_id", stops);
        ok = json_folder_write(folder, GENERATION_CONFIG, config, error);
    }
    json_decref(stops);
    json_decref(config);
    return ok;
}

// Files are copied first, so that a tokenizer or a template that firn can't read is kept too.
static bool write_companions(const Merger *merger, const char *folder, Error *error) {
    static const char *const of_model[] = {GENERATION_CONFIG, "preprocessor_config.json",
                                           "video_preprocessor_config.json",
                                           "processor_config.json", NULL};
    static const char *const of_text[] = {"tokenizer.json",
                                          "tokenizer_config.json",
                                          "special_tokens_map.json",
                                          "added_tokens.json",
                                          "tokenizer.model",
                                          "vocab.json",
                                          "merges.txt",
                                          "chat_template.jinja",
                                          "chat_template.json",
                                          NULL};
    const ModelSource *source = &merger->model.source;
    const Codec *codec = &merger->codec;
    return copy_present(source->folder, folder, of_model, error) &&
           copy_present(tokenizer_exists(source->adapter_folder) ? source->adapter_folder
                                                                 : source->folder,
                        folder, of_text, error) &&
           ((codec->has_own_template && !codec->template) || codec_save(codec, folder, error)) &&
           (!codec->tokenizer || write_stops(merger, folder, error));
}

// The config comes last, and an earlier one goes first: a folder that has one is whole.
static bool write_model(Merger *merger, NumberType type, const char *folder, Error *error) {
    TensorSet set = {folder,
                     MODEL_STEM,
                     merger->outputs,
                     merger->model.count,
                     produce,
                     merger,
                     merger->settings->max_shard_size};
    char *config = path_join(folder, "config.json");
    bool ok =
        folder_create(folder, error) && path_remove(config, error) && tensor_set_begin(&set, error);
    free(config);
    for (int file = 0; ok && file < tensor_set_files(&set); file++)
        ok = tensor_set_write_file(&set, file, error);
    progress_end(&merger->progress);
    return ok && tensor_set_end(&set, error) && write_companions(merger, folder, error) &&
           model_config_write(&merger->model.source.config, type_name(type), folder, error);
}

bool merging_run(const Settings *settings, MergeResult *result, Error *error) {
    Merger merger = {settings};
    const ModelSource *source = &merger.model.source;
    const char *folder = NULL;
    bool ok = merged_open(&merger.model, settings, error) &&
              choose_folder(settings, source, &folder, error) &&
              codec_open(&merger.codec, settings, source->folder, source->adapter_folder, error);
    NumberType type = ok ? describe_outputs(&merger) : TYPE_F32;
    ok = ok && write_model(&merger, type, folder, error);
    Rounding sums = merger.rounding;
    *result = (MergeResult){folder,
                            type_name(type),
                            merger.model.count,
                            merger.model.adapted,
                            sums.changed > 0 ? sqrt(sums.error_squares / sums.change_squares) : 0,
                            (double)sums.unchanged / (double)size_max(sums.changed, 1)};
    if (ok && sums.changed == 0)
        console_warning("the adapter is all zeros, so the result equals the base. Was it trained?");
    if (ok && result->lost > 0.1 && type != TYPE_F32)
        console_warning("%s is too coarse for this adapter, so the result may answer differently. "
                        "Use --save_dtype %s.",
                        result->dtype, type == TYPE_BF16 ? "float16 or float32" : "float32");
    free(merger.outputs);
    codec_free(&merger.codec);
    merged_close(&merger.model);
    return ok;
}
