#include "deliver/pieces.h"

#include <math.h>

bool pieces_run(Span whole, int64_t size, int threads, PieceWork *work, void *context,
                Error *error) {
    int64_t failed = INT64_MAX;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (whole.count > size)
    for (int64_t first = whole.first; first < span_end(whole); first += size) {
        Error own;
        if (work(context, span_overlap((Span){first, size}, whole), &own))
            continue;
#pragma omp critical
        if (first < failed) {
            failed = first;
            *error = own;
        }
    }
    return failed == INT64_MAX;
}

bool pieces_check_range(const float *values, int64_t count, bool is_f16, const char *name,
                        Error *error) {
    float limit = is_f16 ? 65520 : 0x1.FFp127F; // from there on, rounding gives infinity
    for (int64_t i = 0; i < count; i++)
        if (!(fabsf(values[i]) < limit))
            return fail_input(
                error, "%s would hold the value %g. %s", name, values[i],
                is_f16 && isfinite(values[i])
                    ? "That needs more range than float16 has; use bfloat16 or float32."
                    : "Check the weights and the adapter, or use an earlier checkpoint.");
    return true;
}
