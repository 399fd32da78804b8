#include "fuzz.h"

#include "text/chat.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static Tokenizer *tokenizer;
    static json_t *messages;
    if (!tokenizer) {
        tokenizer = tokenizer_open_bytes();
        messages = json_loads("[{\"role\": \"user\", \"content\": \" é\\n\"}, {\"role\": "
                              "\"assistant\", \"content\": \"a</think>b\", "
                              "\"tool_calls\": [{\"function\": {\"name\": \"f\", \"arguments\": "
                              "{\"x\": [1.5, null]}}}]}]",
                              0, NULL);
    }
    Error error;
    RenderedChat rendered = {0};
    ChatTemplate *template = chat_template_open(fuzz_write("chat_template.jinja", data, size),
                                                tokenizer, (struct tm){0}, &error);
    if (template && chat_render(template, &(Chat){messages, messages}, &rendered, &error))
        for (int64_t i = 0; i < rendered.turn_count; i++)
            INVARIANT(rendered.turns[i].start >= (i > 0 ? rendered.turns[i - 1].end : 0) &&
                      rendered.turns[i].start <= rendered.turns[i].end &&
                      rendered.turns[i].end <= rendered.output.text.length);
    rendered_chat_free(&rendered);
    chat_template_free(template);
    return 0;
}
