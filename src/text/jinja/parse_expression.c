// Expressions, from the tightest binding to the loosest, with Jinja's precedence.
#include "text/jinja/syntax.h"

#include "base/alloc.h"

Node *parser_node(Parser *parser, Node node) {
    node.line = parser->work->line = parser->token[-1].line;
    return memcpy(work_allocate(parser->work, sizeof node), &node, sizeof node);
}

static bool is_text(const Token *token, const char *text) {
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SIGN) &&
           string_is(token->value.string, text);
}

bool parser_accept(Parser *parser, const char *text) {
    bool found = is_text(parser->token, text);
    parser->token += found;
    return found;
}

void parser_refuse(Parser *parser, const char *expected) {
    String found = value_print(parser->work, parser->token->value);
    parser->work->line = parser->token->line;
    work_fail(parser->work, "expected %s before '%.*s'; it is wrong or not supported", expected,
              STRING_ARGUMENTS(found));
}

void parser_expect(Parser *parser, const char *text) {
    if (!parser_accept(parser, text))
        parser_refuse(parser, text);
}

Value parser_name(Parser *parser) {
    if (parser->token->kind != TOKEN_NAME)
        parser_refuse(parser, "a name");
    return parser->token++->value;
}

static Node *constant(Parser *parser, Value value) {
    return parser_node(parser, (Node){NODE_CONSTANT, .value = value});
}

// Up to the closing sign. An item may be a chain of nodes.
static Node *parse_list(Parser *parser, const char *closer, Node *(*parse_item)(Parser *parser)) {
    Node *first = NULL;
    for (Node **end = &first; !parser_accept(parser, closer);) {
        for (*end = parse_item(parser); *end;)
            end = &(*end)->next;
        if (!is_text(parser->token, closer))
            parser_expect(parser, ",");
    }
    return first;
}

static Node *parse_member(Parser *parser) {
    Node *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static Node *parse_argument(Parser *parser) {
    if (parser_accept(parser, "**"))
        return parser_node(parser, (Node){NODE_SPREAD, .a = parse_expression(parser)});
    if (parser->token->kind != TOKEN_NAME || !is_text(parser->token + 1, "="))
        return parse_expression(parser);
    Value name = parser_name(parser);
    parser->token++;
    return parser_node(parser, (Node){NODE_NAMED, .value = name, .a = parse_expression(parser)});
}

static Node *container(Parser *parser, ValueKind kind, const Node *items) {
    return parser_node(parser, (Node){NODE_CONTAINER, .value = {kind}, .a = items});
}

Node *parse_tuple(Parser *parser, Node *(*parse_item)(Parser *parser)) {
    Node *first = parse_item(parser);
    if (!is_text(parser->token, ","))
        return first;
    for (Node *last = first; parser_accept(parser, ",") && !is_text(parser->token, ")") &&
                             parser->token->kind != TOKEN_CLOSE;)
        last = last->next = parse_item(parser);
    return container(parser, VALUE_TUPLE, first);
}

static Node *parse_constant(Parser *parser) {
    Value value = parser->token++->value;
    while (value.kind == VALUE_STRING && parser->token->kind == TOKEN_CONSTANT &&
           parser->token->value.kind == VALUE_STRING)
        value = value_arithmetic(parser->work, string_of("+"), value, parser->token++->value);
    return constant(parser, value);
}

static Node *parse_primary(Parser *parser) {
    if (parser->token->kind == TOKEN_CONSTANT)
        return parse_constant(parser);
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return constant(parser, value_bool(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return constant(parser, value_bool(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return constant(parser, (Value){VALUE_NONE});
    if (parser_accept(parser, "["))
        return container(parser, VALUE_LIST, parse_list(parser, "]", parse_expression));
    if (parser_accept(parser, "{"))
        return container(parser, VALUE_DICT, parse_list(parser, "}", parse_member));
    if (parser_accept(parser, "(")) {
        Node *inner = is_text(parser->token, ")") ? container(parser, VALUE_TUPLE, NULL)
                                                  : parse_tuple(parser, parse_expression);
        parser_expect(parser, ")");
        return inner;
    }
    if (parser->token->kind != TOKEN_NAME)
        parser_refuse(parser, "a value");
    return parser_node(parser, (Node){NODE_NAME, .value = parser_name(parser)});
}

static Node *parse_bound(Parser *parser) {
    return is_text(parser->token, ":") || is_text(parser->token, "]")
               ? constant(parser, (Value){VALUE_NONE})
               : parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, const Node *object) {
    Node *first = parse_bound(parser);
    bool is_slice = parser_accept(parser, ":");
    if (is_slice) {
        first->next = parse_bound(parser);
        parser_accept(parser, ":");
        first->next->next = parse_bound(parser);
    }
    parser_expect(parser, "]");
    return parser_node(parser, (Node){is_slice ? NODE_SLICE : NODE_ITEM, .a = object, .b = first});
}

static Node *parse_postfix(Parser *parser, Node *node) {
    for (;;) {
        if (parser_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_accept(parser, "("))
            node = parser_node(
                parser, (Node){NODE_CALL, .a = node, .b = parse_list(parser, ")", parse_argument)});
        else if (!parser_accept(parser, "."))
            return node;
        else if (parser->token->value.kind == VALUE_INTEGER)
            node = parser_node(parser, (Node){NODE_ITEM, .a = node, .b = parse_constant(parser)});
        else
            node = parser_node(parser,
                               (Node){NODE_ATTRIBUTE, .value = parser_name(parser), .a = node});
    }
}

static Node *negated(Parser *parser, Node *node, bool negate) {
    return negate ? parser_node(parser, (Node){NODE_NOT, .a = node}) : node;
}

static Node *parse_test(Parser *parser, const Node *operand) {
    bool negate = parser_accept(parser, "not");
    Node test = {NODE_TEST, .value = parser_name(parser), .a = operand};
    const Token *next = parser->token;
    if (parser_accept(parser, "("))
        test.b = parse_list(parser, ")", parse_argument);
    else if (next->kind == TOKEN_CONSTANT || is_text(next, "[") || is_text(next, "{") ||
             (next->kind == TOKEN_NAME && !is_text(next, "else") && !is_text(next, "or") &&
              !is_text(next, "and")))
        test.b = parse_postfix(parser, parse_primary(parser));
    return negated(parser, parser_node(parser, test), negate);
}

Node *parse_filters(Parser *parser, Node *operand) {
    for (;;) {
        if (parser_accept(parser, "is")) {
            operand = parse_test(parser, operand);
        } else if (parser_accept(parser, "|")) {
            Node filter = {NODE_FILTER, .value = parser_name(parser), .a = operand};
            if (parser_accept(parser, "("))
                filter.b = parse_list(parser, ")", parse_argument);
            operand = parser_node(parser, filter);
        } else {
            return operand;
        }
    }
}

static Node *parse_signed(Parser *parser) {
    int64_t sign = parser_accept(parser, "-") ? -1 : parser_accept(parser, "+");
    if (sign == 0)
        return parse_postfix(parser, parse_primary(parser));
    work_enter(parser->work);
    Node product = {NODE_ARITHMETIC, .value = value_string(string_of("*")),
                    .a = parse_signed(parser)};
    parser->work->depth--;
    product.b = constant(parser, value_integer(sign));
    return parser_node(parser, product);
}

static bool accept_any(Parser *parser, const char *const *signs) {
    while (*signs && !parser_accept(parser, *signs))
        signs++;
    return *signs != NULL;
}

static Node *parse_arithmetic(Parser *parser, int level) {
    static const char *const levels[][5] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}};
    if (level == COUNT_OF(levels))
        return parse_filters(parser, parse_signed(parser));
    Node *left = parse_arithmetic(parser, level + 1);
    while (accept_any(parser, levels[level])) {
        Node node = {NODE_ARITHMETIC, .value = parser->token[-1].value, .a = left};
        node.b = parse_arithmetic(parser, level + 1);
        left = parser_node(parser, node);
    }
    return left;
}

// a < b < c is a < b and b < c.
static Node *parse_comparison(Parser *parser) {
    static const char *const signs[] = {"==", "!=", "<", "<=", ">", ">=", "in", NULL};
    Node *left = parse_arithmetic(parser, 0);
    Node *chain = NULL;
    for (;;) {
        bool negate = is_text(parser->token, "not") && is_text(parser->token + 1, "in");
        parser->token += negate;
        if (!accept_any(parser, signs))
            return chain ? chain : left;
        Node test = {NODE_TEST, .value = parser->token[-1].value, .a = left};
        test.b = left = parse_arithmetic(parser, 0);
        Node *link = negated(parser, parser_node(parser, test), negate);
        chain = chain ? parser_node(parser, (Node){NODE_AND, .a = chain, .b = link}) : link;
    }
}

static Node *parse_negation(Parser *parser) {
    work_enter(parser->work);
    Node *node = parser_accept(parser, "not") ? negated(parser, parse_negation(parser), true)
                                              : parse_comparison(parser);
    parser->work->depth--;
    return node;
}

static Node *parse_conjunction(Parser *parser) {
    Node *left = parse_negation(parser);
    while (parser_accept(parser, "and"))
        left = parser_node(parser, (Node){NODE_AND, .a = left, .b = parse_negation(parser)});
    return left;
}

Node *parse_unconditional(Parser *parser) {
    Node *left = parse_conjunction(parser);
    while (parser_accept(parser, "or"))
        left = parser_node(parser, (Node){NODE_OR, .a = left, .b = parse_conjunction(parser)});
    return left;
}

Node *parse_expression(Parser *parser) {
    work_enter(parser->work);
    Node *node = parse_unconditional(parser);
    while (parser_accept(parser, "if")) {
        Node choice = {NODE_CHOICE, .a = parse_unconditional(parser), .b = node};
        choice.c = parser_accept(parser, "else")
                       ? parse_expression(parser)
                       : constant(parser, value_undefined(string_of("else")));
        node = parser_node(parser, choice);
    }
    parser->work->depth--;
    return node;
}
