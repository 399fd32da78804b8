#include "model/norm.h"

#include "base/alloc.h"

static Parameter *declare(Builder *builder, const char *module, const char *ending, int64_t width,
                          float start) {
    char *name = alloc_format("%s.%s", module, ending);
    Parameter *parameter = builder_vector(builder, name, width, start);
    parameter->kind = "norms";
    free(name);
    return parameter;
}

Norm norm_declare(Builder *builder, NormKind kind, const char *name, int64_t width) {
    Norm norm = {.kind = kind, .epsilon = (float)builder->config->norm_epsilon};
    norm.weight = declare(builder, name, "weight", width, kind != NORM_RMS_OFFSET);
    if (kind == NORM_LAYER)
        norm.bias = declare(builder, name, "bias", width, 0);
    return norm;
}

static Normalisation of(const Norm *norm, Tensor x) {
    return (Normalisation){.x = x,
                           .weight = parameter_value(norm->weight),
                           .bias = parameter_value(norm->bias),
                           .epsilon = norm->epsilon,
                           .weight_offset = norm->kind == NORM_RMS_OFFSET,
                           .centred = norm->kind == NORM_LAYER};
}

void norm_forward(const Norm *norm, const Pass *pass, Tensor x, Tensor y) {
    op_norm(pass->stream, (NormArgs){of(norm, x), y});
}

void norm_backward(const Norm *norm, const Pass *pass, Tensor x, Tensor d_y, Tensor d_x,
                   bool accumulate) {
    op_norm_backward(pass->stream,
                     (NormBackwardArgs){of(norm, x), d_y, d_x, parameter_gradient(norm->weight),
                                        parameter_gradient(norm->bias), accumulate});
}
