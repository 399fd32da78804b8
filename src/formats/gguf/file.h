// The GGUF container: typed metadata, a table of tensors, and their aligned bytes.
#pragma once

#include "base/json.h"
#include "base/strings.h"
#include "formats/gguf/blocks.h"
#include "formats/safetensors.h"

#define GGUF_MAGIC "GGUF"

enum { GGUF_VERSION = 3, GGUF_ALIGNMENT = 32, GGUF_NAME_SIZE = 64, GGUF_DIMENSIONS = 4 };

// The values are the format's own.
typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_KINDS
} GgufKind;

typedef struct {
    char name[GGUF_NAME_SIZE];
    Shape shape; // the outermost dimension first, which is the reverse of the file's order
    BlockType type;
    int64_t offset; // in the file; only for a tensor that was read
} GgufTensor;

typedef struct {
    json_t *metadata;
    GgufTensor *tensors; // sorted by name
    int64_t count;
} GgufFile;

// By its first bytes.
bool gguf_is_file(const char *path);
// Reads the header, and checks it against the file's size. Must be freed even if this fails.
bool gguf_read(GgufFile *file, const char *path, Error *error);
const GgufTensor *gguf_find(const GgufFile *file, const char *name);
void gguf_free(GgufFile *file);

// Metadata on its way into a file. Starts as zero.
typedef struct {
    Text bytes;
    int64_t count;
} GgufMetadata;

// Takes over the value, or a list of them, of the kind U32, I32, F32, BOOL or STRING. NULL adds
// nothing.
void gguf_put(GgufMetadata *metadata, const char *key, GgufKind kind, json_t *value);
// All that precedes the tensors' bytes, which follow in order, each padded to the alignment.
void gguf_format_header(const GgufMetadata *metadata, const GgufTensor *tensors, int64_t count,
                        Text *out);
int64_t gguf_tensor_bytes(const GgufTensor *tensor); // without padding
