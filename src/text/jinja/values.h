// A template's values, which behave as Python's do, and the memory that they live in.
#pragma once

#include "text/jinja/jinja.h"

#include <setjmp.h>
#include <string.h>

// One parsing or rendering. Its memory is freed at once, so that a failure can jump straight out.
typedef struct {
    struct Chunk *chunks;
    char *free_start;
    int64_t free_bytes;
    int64_t steps_left, bytes_left;
    int depth, line;
    const struct tm *date;
    Error *error;
    jmp_buf escape;
} Work;

// Returns false if `body` failed.
bool work_run(Work *work, void (*body)(Work *work, void *context), void *context);
_Noreturn void work_fail(Work *work, const char *format, ...) PRINTF_LIKE(2);
void *work_allocate(Work *work, int64_t bytes) __attribute__((returns_nonnull)); // not zeroed
void *work_grow(Work *work, void *items, int64_t *capacity, int64_t needed, int64_t item_size);
void work_spend(Work *work, int64_t steps);
void work_enter(Work *work); // a level of nesting; the caller lowers `depth` again
void work_free(Work *work);

typedef struct {
    const char *bytes; // valid UTF-8
    int64_t length;
    const Mark *marks;
    int32_t mark_count;
    bool is_markup; // after the filter `safe`; adding to it escapes the other side
} String;

#define STRING_ARGUMENTS(string)                                                                   \
    (int)((string).length < 200 ? (string).length : 200), (string).bytes

typedef enum {
    VALUE_UNDEFINED, // `string` names what is missing
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_VIEW,      // a range, or a dict's keys, values or items
    VALUE_GENERATOR, // what map and select give
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_METHOD, // or a global function
} ValueKind;

typedef struct Value Value;

// A list's items; a dict's keys and values in turn.
typedef struct {
    Value *items;
    int64_t count, capacity;
} List;

typedef struct {
    const Value *items;
    int count;
    List named;
} Arguments;

typedef Value Function(Work *work, Value self, const Arguments *arguments);

struct Value {
    ValueKind kind;
    union {
        int64_t integer;
        double real;
        String string;
        List *list;
        struct {
            const List *items;
            int64_t index;
        } loop;
        struct {
            const struct Node *node;
            struct Scope *scope;
        } macro;
        struct {
            Function *function; // NULL for one that Python has and firn lacks
            const Value *self;
            const char *name;
        } method;
    };
};

static inline String string_of(const char *text) {
    return (String){text, (int64_t)strlen(text)};
}

static inline bool string_is(String string, const char *text) {
    return (size_t)string.length == strlen(text) && memcmp(string.bytes, text, string.length) == 0;
}

static inline Value value_string(String string) {
    return (Value){VALUE_STRING, .string = string};
}

static inline Value value_bool(bool truth) {
    return (Value){VALUE_BOOL, .integer = truth};
}

static inline Value value_integer(int64_t integer) {
    return (Value){VALUE_INTEGER, .integer = integer};
}

static inline Value value_undefined(String name) {
    return (Value){VALUE_UNDEFINED, .string = name};
}

static inline bool value_is_whole(Value value) {
    return value.kind == VALUE_BOOL || value.kind == VALUE_INTEGER;
}

static inline bool value_is_number(Value value) {
    return value_is_whole(value) || value.kind == VALUE_FLOAT;
}

static inline double value_real(Value value) {
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

Value value_container(Work *work, ValueKind kind);
Value value_pair(Work *work, Value first, Value second);
// Strings are marked as coming from `message`, unless that is -1.
Value value_from_json(Work *work, const json_t *json, int64_t message);
void list_add(Work *work, List *list, Value item);
Value *dict_find(Work *work, const List *dict, Value key); // or NULL
void dict_update(Work *work, List *dict, Value other);
void dict_set(Work *work, List *dict, Value key, Value value);

const char *value_type_name(Value value);
_Noreturn void value_refuse(Work *work, Value value, const char *operation);
bool value_is_true(Value value);
bool value_equal(Work *work, Value a, Value b);
int value_compare(Work *work, Value a, Value b);
bool value_contains(Work *work, Value container, Value item);
const List *value_items(Work *work, Value value); // what a loop over it gives
int64_t value_length(Work *work, Value value);
int64_t value_as_integer(Work *work, Value value);
String value_as_string(Work *work, Value value); // only of a string

// Builds a string from pieces, keeping their marks. Starts as {work}.
typedef struct {
    Work *work;
    char *bytes;
    int64_t length, capacity;
    Mark *marks;
    int64_t mark_count, mark_capacity;
} Writer;

void writer_add(Writer *writer, String string);
void writer_add_text(Writer *writer, const char *text);
void writer_add_character(Writer *writer, int32_t character);
// All that was written from `start` on stands for the source.
void writer_inherit(Writer *writer, int64_t start, String source);
String writer_string(const Writer *writer);
String string_part(Work *work, String string, int64_t start, int64_t end);

// print.c
String value_print(Work *work, Value value); // Python's str
Function filter_tojson;

// operators.c
Value value_arithmetic(Work *work, String operator_text, Value a, Value b);
Value value_attribute(Work *work, Value object, String name);
Value value_item(Work *work, Value object, Value key);
Value value_slice(Work *work, Value object, const Value bounds[3]);

// The argument at a position or under a name. `names` lists all, separated by spaces, and any
// other argument is refused.
void arguments_check(Work *work, const Arguments *arguments, const char *names);
Value argument(Work *work, const Arguments *arguments, int position, const char *name,
               Value fallback);

typedef struct {
    const char *name;
    Function *function;
} NamedFunction;

// methods.c. The result is undefined if Python has no such thing either.
Value method_find(Work *work, Value object, String name);
Value global_find(String name);
bool python_is_space(int32_t character);
Function method_strip, method_replace, method_upper, method_lower, method_capitalize, method_items;

// filters.c and tests.c
Value filter_apply(Work *work, String name, Value value, const Arguments *arguments);
bool test_apply(Work *work, String name, Value value, const Arguments *arguments);
