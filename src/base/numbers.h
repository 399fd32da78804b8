// Statistics of a few numbers.
#pragma once

#include <stdint.h>

// Sorts the values, and gives NaN for none.
double numbers_median(double *values, int64_t count);
