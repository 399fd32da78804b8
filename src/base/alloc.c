#include "base/alloc.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static _Noreturn void out_of_memory(void) {
    fputs("firn: the system has no memory left. Free some, or ask for a larger share.\n", stderr);
    _exit(ERROR_RUNTIME);
}

void alloc_insist(bool succeeded) {
    if (!succeeded)
        out_of_memory();
}

static size_t checked_bytes(int64_t count, size_t item_size) {
    int64_t bytes = 0;
    if (!size_multiply(count, (int64_t)item_size, &bytes))
        out_of_memory();
    return bytes > 0 ? (size_t)bytes : 1;
}

void *alloc_zeroed(int64_t count, size_t item_size) {
    void *items = calloc(1, checked_bytes(count, item_size));
    if (!items)
        out_of_memory();
    return items;
}

void *alloc_resize(void *items, int64_t count, size_t item_size) {
    void *moved = realloc(items, checked_bytes(count, item_size));
    if (!moved)
        out_of_memory();
    return moved;
}

void *alloc_grow(void *items, int64_t *capacity, int64_t needed, size_t item_size) {
    if (items && needed <= *capacity)
        return items;
    *capacity = size_max(size_max(needed, 8), *capacity * 2);
    return alloc_resize(items, *capacity, item_size);
}

char *alloc_string(const char *string) {
    return alloc_format("%s", string);
}

char *alloc_format(const char *format, ...) {
    char *string = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    if (length < 0)
        out_of_memory();
    return string;
}
