// A record of any shape as one of three things: token ids, a chat, or plain text.
#pragma once

#include "data/columns.h"

typedef struct {
    RecordShape shape;
    json_t *fields[FIELDS]; // borrowed from the record; NULL where absent or null
    // For all shapes but ids, either messages or text. Of a pair, the chosen side.
    json_t *messages, *tools, *variables;
    Text text;
    int64_t prompt_length; // the messages or bytes before a completion; 0 where there is none
} Example;

// The same record with the other side of its pair.
bool example_read_rejected(Example *rejected, const Example *chosen, bool from_cells, Error *error);
// In a table's cells, lists are JSON text, and an empty cell is a null where it can be. Adds the
// record's other columns to `ignored`. The example must be freed even if this fails.
bool example_read(Example *example, json_t *record, bool from_cells, const Columns *columns,
                  StringList *ignored, Error *error);
void example_free(Example *example);
