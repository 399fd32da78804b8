// A run of consecutive indices.
#pragma once

#include "base/alloc.h"

typedef struct {
    int64_t first, count;
} Span;

static inline int64_t span_end(Span span) {
    return span.first + span.count;
}

static inline bool span_has(Span span, int64_t index) {
    return index >= span.first && index < span_end(span);
}

static inline Span span_between(int64_t first, int64_t end) {
    return (Span){first, size_max(end - first, 0)};
}

static inline Span span_overlap(Span a, Span b) {
    return span_between(size_max(a.first, b.first), size_min(span_end(a), span_end(b)));
}

// One of `parts` shares of `total`, the larger ones first. No share shrinks as the total grows.
static inline Span span_share(int64_t total, int64_t parts, int64_t index) {
    return (Span){total / parts * index + size_min(index, total % parts),
                  total / parts + (index < total % parts)};
}
