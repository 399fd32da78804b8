// Work on a tensor that several threads share, a piece at a time.
#pragma once

#include "base/span.h"

typedef bool PieceWork(void *context, Span piece, Error *error);

// Covers `whole` with pieces of up to `size`. A failure reports the first piece that failed.
bool pieces_run(Span whole, int64_t size, int threads, PieceWork *work, void *context,
                Error *error);
// Refuses values that are NaN, or too large for the type that will hold them.
bool pieces_check_range(const float *values, int64_t count, bool is_f16, const char *name,
                        Error *error);
