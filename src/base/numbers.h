// Statistics of a few numbers.
#pragma once

#include <stdint.h>

// Both sort the values, and give NaN for none.
double numbers_quantile(double *values, int64_t count, double share);
double numbers_median(double *values, int64_t count);
