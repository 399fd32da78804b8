// JSON records: one a line, the items of one list, or indented objects one after another.
#include "data/files/reader.h"

#include "base/alloc.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    bool in_list, after_item, closed;
} Place;

static bool next_line(Reader *reader, RawRecord *record, Text *bytes, Error *error) {
    bool ok = reader_next_line(reader, record, bytes, error);
    record->kind = record->kind == RECORD_TEXT ? RECORD_JSON : RECORD_END;
    return ok;
}

static bool skip_spaces(TextStream *stream, Error *error) {
    do {
        text_stream_drop(stream, (int64_t)strspn(stream->bytes, " \t\n"));
        if (!text_stream_fill(stream, 1, error))
            return false;
    } while (strspn(stream->bytes, " \t\n") > 0);
    return true;
}

// Only counts brackets: the parser judges the rest. *end is -1 if `limit` or the file ends first.
static bool find_end(TextStream *stream, int64_t limit, int64_t *end, Error *error) {
    int64_t depth = 0;
    bool in_string = false;
    *end = -1;
    for (int64_t at = 0; *end < 0 && at < limit; at++) {
        if (at >= stream->length && !text_stream_fill(stream, at + 1, error))
            return false;
        if (at >= stream->length)
            break;
        char byte = stream->bytes[at];
        at += in_string && byte == '\\';
        in_string ^= byte == '"';
        if (in_string)
            continue;
        if (depth == 0 && at > 0 && (byte == ',' || byte == ']' || byte == '\n'))
            *end = at;
        depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
        if (depth == 0 && (byte == '}' || byte == ']'))
            *end = at + 1;
    }
    return true;
}

static bool fail_at(const Reader *reader, const char *cause, Error *error) {
    return fail_input(error,
                      "%s:%" PRId64 ": not valid JSON: %s. Mend the file, or fetch it again.",
                      reader->path, reader->stream.line, cause);
}

// Steps over the comma or the closing bracket after a list's item.
static bool leave_item(Reader *reader, Error *error) {
    TextStream *stream = &reader->stream;
    Place *place = reader->state;
    bool has_comma = place->after_item && stream->bytes[0] == ',';
    text_stream_drop(stream, has_comma);
    if (!skip_spaces(stream, error))
        return false;
    if (stream->length == 0)
        return fail_at(reader, "the file ends inside its list, so it is truncated", error);
    place->closed = stream->bytes[0] == ']';
    text_stream_drop(stream, place->closed);
    if (!skip_spaces(stream, error))
        return false;
    if (place->closed)
        return stream->length == 0 ||
               fail_at(reader, "there is more after the end of the list", error);
    return has_comma || !place->after_item || fail_at(reader, "a comma is missing", error);
}

static bool next_value(Reader *reader, RawRecord *record, Text *bytes, Error *error) {
    TextStream *stream = &reader->stream;
    Place *place = reader->state;
    if (!skip_spaces(stream, error) ||
        (place->in_list && !place->closed && !leave_item(reader, error)))
        return false;
    if (stream->length == 0)
        return true;
    int64_t end = 0;
    if (!find_end(stream, INT64_MAX, &end, error))
        return false;
    if (end < 0)
        return fail_at(reader, "this record is never closed; is the file truncated?", error);
    *record = (RawRecord){RECORD_JSON, stream->line};
    text_append(bytes, stream->bytes, end);
    text_stream_drop(stream, end);
    place->after_item = true;
    return true;
}

bool json_reader_open(Reader *reader, Error *error) {
    enum { LOOK_AHEAD = 1 << 20 };
    TextStream *stream = &reader->stream;
    if (!skip_spaces(stream, error) || !text_stream_fill(stream, LOOK_AHEAD, error))
        return false;
    int64_t line_end = (int64_t)strcspn(stream->bytes, "\n");
    int64_t end = 0;
    if (!find_end(stream, line_end, &end, error))
        return false;
    // Lines are best where they do: a broken record then costs only its own line.
    const char *next = stream->bytes + line_end + strspn(stream->bytes + line_end, " \t\n");
    bool is_list = stream->bytes[0] == '[' && !(end >= 0 && *next == '[');
    bool is_indented = stream->bytes[0] == '{' && end < 0 && *next == '"';
    reader->next = is_list || is_indented ? next_value : next_line;
    reader->state = alloc_zeroed(1, sizeof(Place));
    reader->close = free;
    ((Place *)reader->state)->in_list = is_list;
    text_stream_drop(stream, is_list);
    return true;
}
