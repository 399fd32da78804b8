#include "fuzz.h"

#include "formats/gguf/weights.h"
#include "text/gguf/vocabulary.h"

static void read_weights(const char *path) {
    ModelConfig config = {0};
    TensorFiles weights = {0};
    Error error;
    bool ok = gguf_open_model(path, &config, &weights, &error);
    for (int64_t i = 0; ok && i < weights.count; i++) {
        int64_t count = shape_count(weights.tensors[i].shape);
        float *values = alloc_zeroed(count, sizeof *values);
        INVARIANT(stored_tensor_read(&weights.tensors[i], count / 3, count - count / 3, TYPE_F32,
                                     values, &error));
        free(values);
    }
    INVARIANT(!ok || tensor_files_fingerprint(&weights, &(uint64_t){0}, &error));
    tensor_files_close(&weights);
    model_config_free(&config);
}

static void read_tokenizer(const json_t *metadata) {
    static const char text[] = "ab a 12 <s>\xC3\xA4";
    Error error;
    Tokenizer *tokenizer = vocabulary_read(metadata, &error);
    if (!tokenizer)
        return;
    Encoder *encoder = encoder_create(tokenizer);
    Tokens tokens = {0};
    encoder_encode(encoder, text, sizeof text - 1, true, &tokens, &error);
    tokens_free(&tokens);
    encoder_free(encoder);
    tokenizer_free(tokenizer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *path = path_join(fuzz_write("model.gguf", data, size), "model.gguf");
    GgufFile file;
    if (gguf_read(&file, path, &(Error){0})) {
        read_weights(path);
        read_tokenizer(file.metadata);
    }
    gguf_free(&file);
    free(path);
    return 0;
}
