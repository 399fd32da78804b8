#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double numbers_quantile(double *values, int64_t count, double share) {
    if (count == 0)
        return NAN;
    qsort(values, (size_t)count, sizeof *values, compare);
    double place = share * (double)(count - 1);
    double below = values[(int64_t)floor(place)];
    return below + (place - floor(place)) * (values[(int64_t)ceil(place)] - below);
}

double numbers_median(double *values, int64_t count) {
    return numbers_quantile(values, count, 0.5);
}
