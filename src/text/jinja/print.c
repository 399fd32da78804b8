// Values as text, as Python's str, repr and json.dumps write them.
#include "text/jinja/values.h"

#include "base/alloc.h"
#include "base/unicode.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

typedef struct {
    Writer writer;
    bool is_json, ascii_only, sorts_keys;
    bool indents;
    String indent, between_items, after_key;
    int level;
} Printer;

// The fewest digits that read back to the same number.
static void print_float(Writer *writer, double number) {
    char text[40];
    int decimals = 0;
    if (!isfinite(number))
        work_fail(writer->work, "printing a number that is not finite is not supported");
    work_spend(writer->work, 200);
    for (; decimals < 17; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, number);
        if (strtod(text, NULL) == number)
            break;
    }
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", (int)size_max(decimals - exponent, 1), number);
    writer_add_text(writer, text);
}

static bool is_printable(const Printer *printer, int32_t character) {
    if (character < 0x7F || printer->is_json)
        return character >= ' ' && (character < 0x7F || !printer->ascii_only);
    utf8proc_category_t category = utf8proc_category(character);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

static void print_escape(Printer *printer, int32_t character) {
    static const char plain[] = "\n\r\t\\\"'\b\f";
    static const char letters[] = "nrt\\\"'bf";
    const char *found =
        character < 0x80 ? memchr(plain, character, printer->is_json ? 8 : 6) : NULL;
    char text[16];
    if (found)
        snprintf(text, sizeof text, "\\%c", letters[found - plain]);
    else if (printer->is_json && character > 0xFFFF)
        snprintf(text, sizeof text, "\\u%04x\\u%04x", (0xD7C0 + (character >> 10)) & 0xFFFF,
                 0xDC00 + (character & 0x3FF));
    else if (printer->is_json || (character > 0xFF && character <= 0xFFFF))
        snprintf(text, sizeof text, "\\u%04x", character);
    else
        snprintf(text, sizeof text, character > 0xFF ? "\\U%08x" : "\\x%02x", character);
    writer_add_text(&printer->writer, text);
}

static void print_quoted(Printer *printer, String string) {
    Writer *writer = &printer->writer;
    bool doubled = printer->is_json || (memchr(string.bytes, '\'', string.length) &&
                                        !memchr(string.bytes, '"', string.length));
    char quote = doubled ? '"' : '\'';
    writer_add_character(writer, quote);
    int64_t start = writer->length;
    int64_t done = 0;
    work_spend(writer->work, string.length / 2);
    for (int64_t at = 0; at < string.length;) {
        int64_t before = at;
        int32_t character = utf8_next(string.bytes, string.length, &at);
        if (character != quote && character != '\\' && is_printable(printer, character))
            continue;
        writer_add(writer, (String){string.bytes + done, before - done});
        print_escape(printer, character);
        work_spend(writer->work, 4);
        done = at;
    }
    writer_add(writer, (String){string.bytes + done, string.length - done});
    writer_inherit(writer, start, string);
    writer_add_character(writer, quote);
}

static void print_value(Printer *printer, Value value);

static void break_line(Printer *printer) {
    if (!printer->indents)
        return;
    writer_add_text(&printer->writer, "\n");
    for (int i = 0; i < printer->level; i++)
        writer_add(&printer->writer, printer->indent);
}

static void print_member(Printer *printer, Value key, Value value) {
    if (printer->is_json && key.kind != VALUE_STRING && key.kind != VALUE_INTEGER)
        value_refuse(printer->writer.work, key, "use as a JSON key");
    print_value(printer,
                printer->is_json ? value_string(value_print(printer->writer.work, key)) : key);
    writer_add(&printer->writer, printer->after_key);
    print_value(printer, value);
}

static void print_container(Printer *printer, Value value) {
    Work *work = printer->writer.work;
    bool is_dict = value.kind == VALUE_DICT;
    const char *brackets = is_dict                                          ? "{}"
                           : value.kind == VALUE_TUPLE && !printer->is_json ? "()"
                                                                            : "[]";
    const Value exact = value_bool(true);
    if (is_dict)
        value = printer->sorts_keys
                    ? filter_apply(work, string_of("dictsort"), value, &(Arguments){&exact, 1})
                    : method_items(work, value, &(Arguments){0});
    writer_add_character(&printer->writer, brackets[0]);
    printer->level++;
    for (int64_t i = 0; i < value.list->count; i++) {
        Value item = value.list->items[i];
        if (i > 0)
            writer_add(&printer->writer, printer->between_items);
        break_line(printer);
        if (is_dict)
            print_member(printer, item.list->items[0], item.list->items[1]);
        else
            print_value(printer, item);
    }
    printer->level--;
    if (value.list->count > 0)
        break_line(printer);
    if (value.list->count == 1 && brackets[0] == '(')
        writer_add_text(&printer->writer, ",");
    writer_add_character(&printer->writer, brackets[1]);
}

static void print_value(Printer *printer, Value value) {
    Writer *writer = &printer->writer;
    char digits[24];
    work_enter(writer->work);
    work_spend(writer->work, 4);
    if (value.kind == VALUE_NONE) {
        writer_add_text(writer, printer->is_json ? "null" : "None");
    } else if (value.kind == VALUE_BOOL) {
        static const char *const words[] = {"False", "True", "false", "true"};
        writer_add_text(writer, words[2 * printer->is_json + value.integer]);
    } else if (value.kind == VALUE_INTEGER) {
        snprintf(digits, sizeof digits, "%" PRId64, value.integer);
        writer_add_text(writer, digits);
    } else if (value.kind == VALUE_FLOAT) {
        print_float(writer, value.real);
    } else if (value.kind == VALUE_STRING && (printer->is_json || !value.string.is_markup)) {
        print_quoted(printer, value.string);
    } else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_DICT) {
        print_container(printer, value);
    } else {
        value_refuse(writer->work, value, "print");
    }
    writer->work->depth--;
}

String value_print(Work *work, Value value) {
    if (value.kind == VALUE_STRING || value.kind == VALUE_UNDEFINED)
        return value.kind == VALUE_STRING ? value.string : string_of("");
    Printer printer = {{work}, .between_items = string_of(", "), .after_key = string_of(": ")};
    print_value(&printer, value);
    return writer_string(&printer.writer);
}

Value filter_tojson(Work *work, Value self, const Arguments *arguments) {
    const Value none = {VALUE_NONE};
    arguments_check(work, arguments, "ensure_ascii indent separators sort_keys");
    Value indent = argument(work, arguments, 1, "indent", none);
    Value separators = argument(work, arguments, 2, "separators", none);
    Printer printer = {{work},
                       .is_json = true,
                       .ascii_only =
                           value_is_true(argument(work, arguments, 0, "ensure_ascii", none)),
                       .sorts_keys = value_is_true(argument(work, arguments, 3, "sort_keys", none)),
                       .indents = indent.kind != VALUE_NONE,
                       .between_items = string_of(indent.kind == VALUE_NONE ? ", " : ","),
                       .after_key = string_of(": ")};
    if (value_is_whole(indent))
        indent = value_arithmetic(work, string_of("*"), value_string(string_of(" ")), indent);
    if (printer.indents)
        printer.indent = value_as_string(work, indent);
    if (separators.kind != VALUE_NONE) {
        printer.between_items =
            value_as_string(work, value_item(work, separators, value_integer(0)));
        printer.after_key = value_as_string(work, value_item(work, separators, value_integer(1)));
    }
    print_value(&printer, self);
    return value_string(writer_string(&printer.writer));
}
