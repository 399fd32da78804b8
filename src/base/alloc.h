// Host memory and checked sizes. Running out of host memory ends the process with exit code 1.
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define COUNT_OF(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))

// For the result of a library call that fails only for want of memory.
void alloc_insist(bool succeeded);
void *alloc_zeroed(int64_t count, size_t item_size) __attribute__((returns_nonnull));
void *alloc_resize(void *items, int64_t count, size_t item_size) __attribute__((returns_nonnull));
// Returns `items`, moved if need be, with room for `needed` of them. Capacity grows geometrically.
void *alloc_grow(void *items, int64_t *capacity, int64_t needed, size_t item_size);
char *alloc_string(const char *string) __attribute__((returns_nonnull));
char *alloc_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));

static inline int64_t size_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t size_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t size_divide_up(int64_t size, int64_t divisor) {
    return size / divisor + (size % divisor > 0);
}

static inline int64_t size_round_up(int64_t size, int64_t multiple) {
    return size_divide_up(size, multiple) * multiple;
}

// False on overflow or a negative factor.
static inline bool size_multiply(int64_t a, int64_t b, int64_t *product) {
    return a >= 0 && b >= 0 && !__builtin_mul_overflow(a, b, product);
}
