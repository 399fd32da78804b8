// A tensor as the CPU kernels see it: an address and a shape.
#pragma once

#include "base/alloc.h"
#include "device/reference/host.h"

typedef struct {
    char *data;
    NumberType type;
    int64_t rows, cols;
    int64_t pitch; // bytes from one row to the next
} Matrix;

static inline Matrix matrix_of(Tensor tensor) {
    return (Matrix){host_at(tensor, 0, 0), tensor.type, tensor.rows, tensor.cols,
                    tensor.stride * type_size(tensor.type)};
}

static inline Matrix matrix_dense(void *data, NumberType type, int64_t rows, int64_t cols) {
    return (Matrix){data, type, rows, cols, cols * type_size(type)};
}

// Up to `rows` by `cols` from a corner on; fewer where the matrix ends.
static inline Matrix matrix_part(Matrix matrix, int64_t row, int64_t rows, int64_t col,
                                 int64_t cols) {
    matrix.data += row * matrix.pitch + col * type_size(matrix.type);
    matrix.rows = size_min(rows, matrix.rows - row);
    matrix.cols = size_min(cols, matrix.cols - col);
    return matrix;
}

static inline Matrix matrix_rows(Matrix matrix, int64_t row, int64_t rows) {
    return matrix_part(matrix, row, rows, 0, matrix.cols);
}

static inline Matrix matrix_cols(Matrix matrix, int64_t col, int64_t cols) {
    return matrix_part(matrix, 0, matrix.rows, col, cols);
}

static inline float *matrix_floats(Matrix matrix, int64_t row) {
    return (float *)(matrix.data + row * matrix.pitch);
}
