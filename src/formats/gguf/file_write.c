// Lays out a GGUF's header.
#include "formats/gguf/file.h"

#include "base/alloc.h"

static void put_number(Text *out, int64_t value, int bytes) {
    text_append(out, (const char *)&value, bytes);
}

static void put_string(Text *out, const char *bytes, size_t length) {
    put_number(out, (int64_t)length, 8);
    text_append(out, bytes, (int64_t)length);
}

static void put_value(Text *out, GgufKind kind, const json_t *value) {
    if (kind == GGUF_STRING)
        put_string(out, json_string_value(value), json_string_length(value));
    else if (kind == GGUF_F32)
        text_append(out, (const char *)&(float){(float)json_number_value(value)}, sizeof(float));
    else if (kind == GGUF_BOOL)
        put_number(out, json_is_true(value), 1);
    else
        put_number(out, json_integer_value(value), 4);
}

void gguf_put(GgufMetadata *metadata, const char *key, GgufKind kind, json_t *value) {
    Text *out = &metadata->bytes;
    if (!value)
        return;
    metadata->count++;
    put_string(out, key, strlen(key));
    if (json_is_array(value)) {
        put_number(out, GGUF_ARRAY, 4);
        put_number(out, kind, 4);
        put_number(out, (int64_t)json_array_size(value), 8);
        for (size_t i = 0; i < json_array_size(value); i++)
            put_value(out, kind, json_array_get(value, i));
    } else {
        put_number(out, kind, 4);
        put_value(out, kind, value);
    }
    json_decref(value);
}

int64_t gguf_tensor_bytes(const GgufTensor *tensor) {
    return blocks_size(tensor->type, shape_count(tensor->shape));
}

void gguf_format_header(const GgufMetadata *metadata, const GgufTensor *tensors, int64_t count,
                        Text *out) {
    text_append_string(out, GGUF_MAGIC);
    put_number(out, GGUF_VERSION, 4);
    put_number(out, count, 8);
    put_number(out, metadata->count, 8);
    text_append(out, text_string(&metadata->bytes), metadata->bytes.length);
    int64_t offset = 0;
    for (const GgufTensor *tensor = tensors; tensor < tensors + count; tensor++) {
        put_string(out, tensor->name, strlen(tensor->name));
        put_number(out, tensor->shape.dimensions, 4);
        for (int i = tensor->shape.dimensions - 1; i >= 0; i--)
            put_number(out, tensor->shape.sizes[i], 8);
        put_number(out, tensor->type, 4);
        put_number(out, offset, 8);
        offset += size_round_up(gguf_tensor_bytes(tensor), GGUF_ALIGNMENT);
    }
    while (out->length % GGUF_ALIGNMENT != 0)
        put_number(out, 0, 1);
}
