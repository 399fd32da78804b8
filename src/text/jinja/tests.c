// What follows `is`.
#include "text/jinja/values.h"

#include "base/alloc.h"

#define KIND(name) (1U << VALUE_##name)
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static const struct {
    const char *name;
    unsigned kinds;
} kind_tests[] = {
    {"defined", ~KIND(UNDEFINED)},
    {"string", KIND(STRING)},
    {"none", KIND(NONE)},
    {"mapping", KIND(DICT)},
    {"undefined", KIND(UNDEFINED)},
    {"iterable", SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP)},
    {"sequence", SEQUENCES},
    {"boolean", KIND(BOOL)},
    {"integer", KIND(INTEGER)},
    {"float", KIND(FLOAT)},
    {"number", KIND(BOOL) | KIND(INTEGER) | KIND(FLOAT)},
    {"callable", KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(METHOD)},
};

static const struct {
    const char *names[3];
    bool below, equal, above;
} order_tests[] = {{{"<", "lt", "lessthan"}, true, false, false},
                   {{"<=", "le", "le"}, true, true, false},
                   {{">", "gt", "greaterthan"}, false, false, true},
                   {{">=", "ge", "ge"}, false, true, true}};

static bool is_same(Work *work, Value a, Value b) {
    if (b.kind != VALUE_NONE && b.kind != VALUE_BOOL)
        work_fail(work, "sameas is supported only with true, false and none");
    return a.kind == b.kind && value_equal(work, a, b);
}

static bool divides(Work *work, Value divisor, Value value) {
    return !value_is_true(value_arithmetic(work, string_of("%"), value, divisor));
}

static bool test_pair(Work *work, String name, Value value, Value other) {
    if (string_is(name, "==") || string_is(name, "eq") || string_is(name, "equalto"))
        return value_equal(work, value, other);
    if (string_is(name, "!=") || string_is(name, "ne"))
        return !value_equal(work, value, other);
    if (string_is(name, "in"))
        return value_contains(work, other, value);
    if (string_is(name, "sameas"))
        return is_same(work, value, other);
    if (string_is(name, "divisibleby"))
        return divides(work, other, value);
    for (int i = 0; i < 3 * COUNT_OF(order_tests); i++)
        if (string_is(name, order_tests[i / 3].names[i % 3])) {
            int order = value_compare(work, value, other);
            return order < 0    ? order_tests[i / 3].below
                   : order == 0 ? order_tests[i / 3].equal
                                : order_tests[i / 3].above;
        }
    work_fail(work, "the test '%.*s' with an argument is not supported", STRING_ARGUMENTS(name));
}

bool test_apply(Work *work, String name, Value value, const Arguments *arguments) {
    if (arguments->count == 1 && arguments->named.count == 0)
        return test_pair(work, name, value, arguments->items[0]);
    arguments_check(work, arguments, "");
    for (int i = 0; i < COUNT_OF(kind_tests); i++)
        if (string_is(name, kind_tests[i].name))
            return (kind_tests[i].kinds >> value.kind & 1) != 0;
    if (string_is(name, "true") || string_is(name, "false"))
        return is_same(work, value, value_bool(name.bytes[0] == 't'));
    if (string_is(name, "even") || string_is(name, "odd"))
        return divides(work, value_integer(2), value) == (name.bytes[0] == 'e');
    work_fail(work, "the test '%.*s' is not supported", STRING_ARGUMENTS(name));
}
