// The input is a tokenizer.json, and after a zero byte, a text for it.
#include "fuzz.h"

#include "text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t split = strnlen((const char *)data, size);
    Error error;
    Tokenizer *tokenizer = tokenizer_open(fuzz_write("tokenizer.json", data, split), &error);
    if (!tokenizer)
        return 0;
    Encoder *encoder = encoder_create(tokenizer);
    Tokens tokens = {0};
    Text text = {0};
    split = split < size ? split + 1 : 0;
    if (encoder_encode(encoder, (const char *)data + split, (int64_t)(size - split), true, &tokens,
                       &error))
        for (int64_t i = 0; i < tokens.count; i++) {
            INVARIANT(tokens.starts[i] >= (i > 0 ? tokens.starts[i - 1] : 0) &&
                      tokens.starts[i] <= (int64_t)size);
            tokenizer_decode(tokenizer, tokens.ids[i], &text);
        }
    text_free(&text);
    tokens_free(&tokens);
    encoder_free(encoder);
    tokenizer_free(tokenizer);
    return 0;
}
