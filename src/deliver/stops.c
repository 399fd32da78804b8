#include "deliver/stops.h"

#include <string.h>

bool stops_have(const json_t *stops, int64_t id) {
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (json_integer_value(json_array_get(stops, i)) == id)
            return true;
    return false;
}

static void add_stop(json_t *stops, const ModelSource *source, int64_t id) {
    if (id >= 0 && id < source->config.vocabulary && !stops_have(stops, id))
        json_array_append_new(stops, json_integer(id));
}

json_t *stops_list(const ModelSource *source, const Codec *codec, bool is_chat) {
    json_t *stops = json_array();
    int32_t turn_end = is_chat ? chat_template_end_token(codec->template) : -1;
    // A template that names eos_token would write other text if that changed.
    if (is_chat && !strstr(chat_template_source(codec->template, false), "eos_token"))
        add_stop(stops, source, turn_end);
    add_stop(stops, source,
             tokenizer_find(codec->tokenizer, tokenizer_role_token(codec->tokenizer, "eos_token")));
    add_stop(stops, source, turn_end);
    if (source->weights.count == 0) // from scratch
        return stops;
    json_t *config = source->is_gguf
                         ? json_incref(source->config.source)
                         : json_folder_read(source->folder, GENERATION_CONFIG, &(Error){0});
    const json_t *ids = json_object_get(config, "eos_token_id");
    for (size_t i = 0; i < (json_is_array(ids) ? json_array_size(ids) : 1); i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        if (json_is_integer(id))
            add_stop(stops, source, json_integer_value(id));
    }
    json_decref(config);
    return stops;
}
