// Parses a GGUF's header, trusting none of its sizes.
#include "formats/gguf/file.h"

#include "base/alloc.h"
#include "base/files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#define EXPORT_AGAIN "Export or copy the file again."

enum { MOST_TENSORS = 1 << 20, LONGEST_LIST = 1 << 24 };

// After a fault, which sticks, everything reads as zero or empty.
typedef struct {
    const char *bytes;
    int64_t size, at;
    bool damaged;
} Cursor;

static const char *take(Cursor *cursor, uint64_t size) {
    cursor->damaged |= size > (uint64_t)(cursor->size - cursor->at);
    if (cursor->damaged)
        return NULL;
    cursor->at += (int64_t)size;
    return cursor->bytes + cursor->at - size;
}

static uint64_t take_number(Cursor *cursor, int size) {
    uint64_t value = 0;
    const char *bytes = take(cursor, size);
    if (bytes)
        memcpy(&value, bytes, size);
    return value;
}

static json_t *take_string(Cursor *cursor) {
    uint64_t length = take_number(cursor, 8);
    const char *bytes = take(cursor, length);
    return bytes ? json_from_bytes(bytes, (int64_t)length) : json_string("");
}

static json_t *take_single(Cursor *cursor, uint64_t kind) {
    static const int sizes[GGUF_KINDS] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (kind == GGUF_STRING)
        return take_string(cursor);
    cursor->damaged |= kind >= GGUF_KINDS || kind == GGUF_ARRAY;
    union {
        uint64_t bits;
        float f32;
        double f64;
    } value = {cursor->damaged ? 0 : take_number(cursor, sizes[kind])};
    switch (kind) {
    case GGUF_F32:
        return json_finite(value.f32);
    case GGUF_F64:
        return json_finite(value.f64);
    case GGUF_BOOL:
        return json_boolean(value.bits);
    case GGUF_I8:
        return json_integer((int8_t)value.bits);
    case GGUF_I16:
        return json_integer((int16_t)value.bits);
    case GGUF_I32:
        return json_integer((int32_t)value.bits);
    default:
        return json_integer((json_int_t)value.bits);
    }
}

static json_t *take_value(Cursor *cursor) {
    uint64_t kind = take_number(cursor, 4);
    if (kind != GGUF_ARRAY)
        return take_single(cursor, kind);
    kind = take_number(cursor, 4);
    uint64_t count = take_number(cursor, 8);
    cursor->damaged |= count > LONGEST_LIST;
    json_t *list = json_array();
    for (uint64_t i = 0; i < count && !cursor->damaged; i++)
        json_array_append_new(list, take_single(cursor, kind));
    return list;
}

static void take_metadata(Cursor *cursor, uint64_t count, json_t *metadata) {
    for (uint64_t i = 0; i < count && !cursor->damaged; i++) {
        json_t *key = take_string(cursor);
        cursor->damaged |= json_object_get(metadata, json_string_value(key)) != NULL;
        json_object_set_new(metadata, json_string_value(key), take_value(cursor));
        json_decref(key);
    }
}

static bool take_tensor(Cursor *cursor, GgufTensor *tensor, Error *error) {
    *tensor = (GgufTensor){0};
    uint64_t length = take_number(cursor, 8);
    cursor->damaged |= length >= GGUF_NAME_SIZE;
    const char *name = take(cursor, length);
    if (name)
        memcpy(tensor->name, name, length);
    uint64_t dimensions = take_number(cursor, 4);
    cursor->damaged |= dimensions < 1 || dimensions > GGUF_DIMENSIONS;
    if (cursor->damaged)
        return true;
    tensor->shape.dimensions = (int)dimensions;
    int64_t most_bytes = sizeof(float);
    for (int i = tensor->shape.dimensions - 1; i >= 0; i--) {
        tensor->shape.sizes[i] = (int64_t)take_number(cursor, 8);
        cursor->damaged |= !size_multiply(most_bytes, tensor->shape.sizes[i], &most_bytes);
    }
    int64_t type = (int64_t)take_number(cursor, 4);
    tensor->offset = (int64_t)take_number(cursor, 8);
    if (cursor->damaged)
        return true;
    if (!block_format(type))
        return fail_input(error,
                          "tensor %s has the type number %" PRId64 ", which firn doesn't read. "
                          "Use a file in one of the types that firn export writes.",
                          tensor->name, type);
    tensor->type = (BlockType)type;
    cursor->damaged |=
        most_bytes == 0 || tensor->shape.sizes[dimensions - 1] % block_format(type)->weights != 0;
    return true;
}

static int compare_offsets(const void *a, const void *b) {
    int64_t left = ((const GgufTensor *)a)->offset;
    int64_t right = ((const GgufTensor *)b)->offset;
    return (left > right) - (left < right);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const GgufTensor *)a)->name, ((const GgufTensor *)b)->name);
}

static bool place_tensors(GgufFile *file, const Cursor *cursor, Error *error) {
    const json_t *given = json_object_get(file->metadata, "general.alignment");
    int64_t alignment = given ? json_integer_value(given) : GGUF_ALIGNMENT;
    if (alignment < 1 || alignment > 1 << 30 || file->count == 0)
        return fail_input(error, "it has no tensors, or no valid general.alignment. " EXPORT_AGAIN);
    int64_t start = size_round_up(cursor->at, alignment);
    int64_t end = 0;
    qsort(file->tensors, (size_t)file->count, sizeof *file->tensors, compare_offsets);
    for (GgufTensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
        if (tensor->offset < end || tensor->offset % alignment != 0)
            return fail_input(error, "damaged: tensor %s is out of place. " EXPORT_AGAIN,
                              tensor->name);
        if (tensor->offset > cursor->size ||
            gguf_tensor_bytes(tensor) > cursor->size - start - tensor->offset)
            return fail_input(error, "truncated in or before tensor %s. " EXPORT_AGAIN,
                              tensor->name);
        end = tensor->offset + gguf_tensor_bytes(tensor);
        tensor->offset += start;
    }
    qsort(file->tensors, (size_t)file->count, sizeof *file->tensors, compare_names);
    for (int64_t i = 1; i < file->count; i++)
        if (compare_names(&file->tensors[i - 1], &file->tensors[i]) == 0)
            return fail_input(error, "damaged: it holds %s twice. " EXPORT_AGAIN,
                              file->tensors[i].name);
    return true;
}

static bool parse(GgufFile *file, Cursor *cursor, Error *error) {
    const char *magic = take(cursor, strlen(GGUF_MAGIC));
    if (!magic || strncmp(magic, GGUF_MAGIC, strlen(GGUF_MAGIC)) != 0)
        return fail_input(error, "not a GGUF file. " EXPORT_AGAIN);
    uint64_t version = take_number(cursor, 4);
    if (!cursor->damaged && version != 2 && version != GGUF_VERSION)
        return fail_input(error,
                          "GGUF version %" PRIu64
                          " is not supported. Use a little-endian file of version 2 or 3.",
                          version);
    uint64_t tensors = take_number(cursor, 8);
    cursor->damaged |= tensors > MOST_TENSORS;
    take_metadata(cursor, take_number(cursor, 8), file->metadata);
    for (int64_t capacity = 0; file->count < (int64_t)tensors && !cursor->damaged;) {
        file->tensors =
            alloc_grow(file->tensors, &capacity, file->count + 1, sizeof *file->tensors);
        if (!take_tensor(cursor, &file->tensors[file->count++], error))
            return false;
    }
    if (cursor->damaged)
        return fail_input(error, "its header is truncated or damaged. " EXPORT_AGAIN);
    if (json_integer_at(file->metadata, "split.count") > 1)
        return fail_input(
            error, "it is one part of a split file. Join the parts with llama-gguf-split --merge.");
    return place_tensors(file, cursor, error);
}

bool gguf_is_file(const char *path) {
    char magic[sizeof GGUF_MAGIC] = {0};
    int descriptor = path_is_file(path) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return false;
    bool ok = file_read_at(descriptor, path, magic, sizeof magic - 1, 0, &(Error){0});
    close(descriptor);
    return ok && strcmp(magic, GGUF_MAGIC) == 0;
}

bool gguf_read(GgufFile *file, const char *path, Error *error) {
    *file = (GgufFile){json_object()};
    MappedFile mapped;
    if (!mapped_file_open(&mapped, path, error))
        return false;
    bool ok = parse(file, &(Cursor){mapped.bytes, mapped.size}, error);
    mapped_file_close(&mapped);
    if (!ok)
        error_context(error, "%s", path);
    return ok;
}

const GgufTensor *gguf_find(const GgufFile *file, const char *name) {
    GgufTensor key = {0};
    snprintf(key.name, sizeof key.name, "%s", name);
    return bsearch(&key, file->tensors, (size_t)file->count, sizeof key, compare_names);
}

void gguf_free(GgufFile *file) {
    json_decref(file->metadata);
    free(file->tensors);
    *file = (GgufFile){0};
}
