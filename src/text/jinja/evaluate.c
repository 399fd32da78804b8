// The value of an expression.
#include "text/jinja/syntax.h"

enum { MOST_ARGUMENTS = 12 };

Scope *scope_create(Work *work, Scope *outer) {
    Scope *scope = work_allocate(work, sizeof *scope);
    *scope = (Scope){.outer = outer};
    return scope;
}

static Value look_up(Work *work, const Scope *scope, Value name) {
    for (; scope; scope = scope->outer) {
        const Value *found = dict_find(work, &scope->variables, name);
        if (found)
            return *found;
    }
    return global_find(name.string);
}

static Value capture(Work *work, Scope *scope, const Node *statements) {
    Writer writer = {work};
    execute(&writer, scope, statements);
    return value_string(writer_string(&writer));
}

static Value call_macro(Work *work, Value macro, const Arguments *arguments) {
    Scope *scope = scope_create(work, macro.macro.scope);
    int position = 0;
    int64_t matched = 0;
    for (const Node *parameter = macro.macro.node->a; parameter; parameter = parameter->next) {
        const Value *given = position < arguments->count
                                 ? &arguments->items[position]
                                 : dict_find(work, &arguments->named, parameter->value);
        matched += given != NULL;
        position++;
        dict_set(work, &scope->variables, parameter->value,
                 given          ? *given
                 : parameter->a ? evaluate(work, scope, parameter->a)
                                : value_undefined(parameter->value.string));
    }
    if (matched < arguments->count + arguments->named.count / 2)
        work_fail(work, "the macro '%.*s' is given an argument that it doesn't name",
                  STRING_ARGUMENTS(macro.macro.node->value.string));
    return capture(work, scope, macro.macro.node->b);
}

// Not inlined, so that only calls pay for the arguments' room on the stack.
__attribute__((noinline)) static Value apply(Work *work, Scope *scope, const Node *node) {
    Value items[MOST_ARGUMENTS];
    Arguments arguments = {items};
    Value subject = evaluate(work, scope, node->a);
    for (const Node *given = node->b; given; given = given->next) {
        if (given->kind == NODE_NAMED)
            dict_set(work, &arguments.named, given->value, evaluate(work, scope, given->a));
        else if (given->kind == NODE_SPREAD)
            dict_update(work, &arguments.named, evaluate(work, scope, given->a));
        else if (arguments.count < MOST_ARGUMENTS)
            items[arguments.count++] = evaluate(work, scope, given);
        else
            work_fail(work, "more than %d arguments are not supported", MOST_ARGUMENTS);
    }
    work->line = node->line;
    if (node->kind == NODE_FILTER)
        return filter_apply(work, node->value.string, subject, &arguments);
    if (node->kind == NODE_TEST)
        return value_bool(test_apply(work, node->value.string, subject, &arguments));
    if (subject.kind == VALUE_MACRO)
        return call_macro(work, subject, &arguments);
    if (subject.kind == VALUE_METHOD && subject.method.function)
        return subject.method.function(work, *subject.method.self, &arguments);
    if (subject.kind != VALUE_METHOD && subject.kind != VALUE_UNDEFINED)
        value_refuse(work, subject, "call");
    String name = subject.kind == VALUE_METHOD ? string_of(subject.method.name) : subject.string;
    work_fail(work, "the function or method '%.*s' is not supported", STRING_ARGUMENTS(name));
}

static Value build_container(Work *work, Scope *scope, const Node *node) {
    Value container = value_container(work, node->value.kind);
    for (const Node *item = node->a; item; item = item->next) {
        Value value = evaluate(work, scope, item);
        if (container.kind == VALUE_DICT) {
            item = item->next;
            dict_set(work, container.list, value, evaluate(work, scope, item));
        } else {
            list_add(work, container.list, value);
        }
    }
    return container;
}

static Value with_operand(Work *work, Scope *scope, const Node *node, Value a) {
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(work, a, node->value.string);
    case NODE_ITEM:
        return value_item(work, a, evaluate(work, scope, node->b));
    case NODE_SLICE: {
        Value bounds[3] = {evaluate(work, scope, node->b)};
        bounds[1] = evaluate(work, scope, node->b->next);
        bounds[2] = evaluate(work, scope, node->b->next->next);
        return value_slice(work, a, bounds);
    }
    case NODE_NOT:
        return value_bool(!value_is_true(a));
    case NODE_AND:
    case NODE_OR:
        return value_is_true(a) == (node->kind == NODE_OR) ? a : evaluate(work, scope, node->b);
    case NODE_CHOICE:
        return evaluate(work, scope, value_is_true(a) ? node->b : node->c);
    default:
        return value_arithmetic(work, node->value.string, a, evaluate(work, scope, node->b));
    }
}

Value evaluate(Work *work, Scope *scope, const Node *node) {
    if (node->kind == NODE_CONSTANT)
        return node->value;
    Value value;
    work->line = node->line;
    work_enter(work);
    if (node->kind == NODE_NAME)
        value = look_up(work, scope, node->value);
    else if (node->kind == NODE_CONTAINER)
        value = build_container(work, scope, node);
    else if (node->kind == NODE_CAPTURE)
        value = capture(work, scope_create(work, scope), node->a);
    else if (node->kind == NODE_CALL || node->kind == NODE_FILTER || node->kind == NODE_TEST)
        value = apply(work, scope, node);
    else
        value = with_operand(work, scope, node, evaluate(work, scope, node->a));
    work->depth--;
    return value;
}
