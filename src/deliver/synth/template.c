// Finds and fills placeholders. Other braces are text, since prompts often show JSON.
#include "deliver/synth/template.h"

#include "base/alloc.h"
#include "data/columns.h"

#include <ctype.h>
#include <string.h>

typedef struct {
    const char *start, *end; // `end` is NULL where more than a name stands between the braces
    char name[LONGEST_KEY];
} Placeholder;

static bool is_name_byte(char byte) {
    return isalnum((unsigned char)byte) || byte == '_' || (unsigned char)byte > 127;
}

static bool find_placeholder(const char *text, Placeholder *found) {
    for (const char *at = strstr(text, "{{"); at; at = strstr(at + 1, "{{")) {
        const char *name = at + 2 + strspn(at + 2, " \t");
        int length = 0;
        while (is_name_byte(name[length]))
            length++;
        if (length == 0)
            continue;
        const char *closing = name + length + strspn(name + length, " \t");
        *found = (Placeholder){at, string_starts_with(closing, "}}") ? closing + 2 : NULL};
        char *given = alloc_format("%.*s", length, name);
        key_normalise(given, found->name);
        free(given);
        return true;
    }
    return false;
}

bool template_names(const char *template, StringList *names, Error *error) {
    static const char *const slips[] = {"{prompt}", "{advocate}", "{critic}"};
    for (int i = 0; i < COUNT_OF(slips); i++)
        for (const char *at = strstr(template, slips[i]); at; at = strstr(at + 1, slips[i]))
            if (at == template || at[-1] != '{')
                return fail_input(error, "%s would be sent as it stands. Write {%s}.", slips[i],
                                  slips[i]);
    Placeholder found;
    for (const char *at = template; find_placeholder(at, &found); at = found.end) {
        if (!found.end)
            return fail_input(error,
                              "\"%.*s\" is no placeholder. Write one name between the braces, as "
                              "in {{ prompt }}.",
                              (int)size_min((int64_t)strcspn(found.start, "\n"), 40), found.start);
        if (!string_list_has(names, found.name))
            string_list_add(names, found.name);
    }
    return true;
}

json_t *template_fill(const char *template, const json_t *values) {
    Text text = {0};
    Placeholder found;
    for (; find_placeholder(template, &found); template = found.end) {
        const json_t *value = json_object_get(values, found.name);
        INVARIANT(found.end && value);
        text_append(&text, template, found.start - template);
        char *line = json_is_string(value) ? NULL : json_line(value);
        text_append(&text, line ? line : json_string_value(value),
                    (int64_t)(line ? strlen(line) : json_string_length(value)));
        free(line);
    }
    // The line break that ends a YAML block is not meant for the model.
    text_append(&text, template, (int64_t)strlen(template) - string_ends_with(template, "\n"));
    json_t *filled = json_from_bytes(text_string(&text), text.length);
    text_free(&text);
    return filled;
}
