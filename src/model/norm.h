// RMS norm and layer norm, of whole rows or of each head.
#pragma once

#include "model/builder.h"
#include "model/pass.h"

typedef enum {
    NORM_RMS,
    NORM_RMS_OFFSET, // whose gain is one more than its weight
    NORM_LAYER,      // centred, with a bias
} NormKind;

typedef struct {
    NormKind kind;
    Parameter *weight, *bias;
    float epsilon;
} Norm;

Norm norm_declare(Builder *builder, NormKind kind, const char *name, int64_t width);
void norm_forward(const Norm *norm, const Pass *pass, Tensor x, Tensor y);
// Sets d_x, which may be d_y, or adds to it with `accumulate`.
void norm_backward(const Norm *norm, const Pass *pass, Tensor x, Tensor d_y, Tensor d_x,
                   bool accumulate);
