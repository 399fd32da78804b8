// The tile primitive on vector registers.
#include "device/cpu/vector/level.h"

enum { MOST_ROWS = 12, DOT_ROWS = 4 };

static void finish(const Matrix *c, const Matrix *sums, float scale, const float *bias,
                   bool accumulate) {
    Matrix to = *c;
    Matrix from = *sums;
    for (int64_t row = 0; row < to.rows; row++) {
        Row out = {to.data + row * to.pitch, to.type, to.cols};
        Row in = row_of_floats(matrix_floats(from, row), to.cols);
        for (int64_t col = 0; col < to.cols; col += LANES) {
            Floats value = scale * row_load(in, col);
            if (bias != NULL)
                value += row_load(row_of_floats(bias, to.cols), col);
            row_update(out, col, value, accumulate);
        }
    }
}

// The part of c that one set of registers sums.
typedef struct {
    int rows, vectors;
} Shape;

typedef Floats Sums[MOST_ROWS][PANEL_VECTORS];

ALWAYS_INLINE void store_as(Shape shape, Sums sums, Matrix c, NumberType type, float scale,
                            bool accumulate) {
    UNROLLED
    for (int i = 0; i < shape.rows; i++) {
        Row out = {c.data + i * c.pitch, type, shape.vectors * LANES};
        UNROLLED
        for (int j = 0; j < shape.vectors; j++)
            row_update(out, j * LANES, scale * sums[i][j], accumulate);
    }
}

// The common cases go straight from the registers.
ALWAYS_INLINE void store_sums(Shape shape, Sums sums, const TileProduct *product, Matrix c,
                              int64_t col) {
    bool plain = product->bias == NULL && c.cols == shape.vectors * LANES;
    if (plain && c.type == TYPE_F32 && product->accumulate) {
        store_as(shape, sums, c, TYPE_F32, product->scale, true);
    } else if (plain && c.type == TYPE_F32) {
        store_as(shape, sums, c, TYPE_F32, product->scale, false);
    } else if (plain && HAS_BF16 && product->accumulate) {
        store_as(shape, sums, c, TYPE_BF16, product->scale, true);
    } else if (plain && HAS_BF16) {
        store_as(shape, sums, c, TYPE_BF16, product->scale, false);
    } else {
        Sums copy;
        Matrix spilled = matrix_dense(copy, TYPE_F32, shape.rows, PANEL_COLS);
        Matrix part = c;
        store_as(shape, sums, spilled, TYPE_F32, 1, false);
        finish(&part, &spilled, product->scale, product->bias == NULL ? NULL : product->bias + col,
               product->accumulate);
    }
}

ALWAYS_INLINE void multiply_block(NumberType type, Shape shape, const TileProduct *product,
                                  int64_t row, int64_t col) {
    Matrix c = matrix_part(product->c, row, shape.rows, col, shape.vectors * LANES);
    const char *left = product->left.data + row * product->left.pitch;
    const char *right = product->right.data + col / PANEL_COLS * product->right.panel_pitch;
    int64_t left_pitch = product->left.pitch;
    int64_t right_pitch = product->right.pitch;
    Sums sums;
    UNROLLED
    for (int i = 0; i < shape.rows; i++) {
        UNROLLED
        for (int j = 0; j < shape.vectors; j++) {
            sums[i][j] = (Floats){0};
            __builtin_prefetch(c.data + i * c.pitch + j * sizeof(Floats));
        }
    }
    for (int64_t word = product->depth; word > 0; word--) {
        Floats across[PANEL_VECTORS];
        UNROLLED
        for (int j = 0; j < shape.vectors; j++)
            across[j] = floats_load(right + j * sizeof(Floats));
        UNROLLED
        for (int i = 0; i < shape.rows; i++) {
            uint32_t bits;
            memcpy(&bits, left + i * left_pitch, sizeof bits);
            UNROLLED
            for (int j = 0; j < shape.vectors; j++)
                sums[i][j] = words_dot(type, sums[i][j], (Floats)(bits + (Bits){0}), across[j]);
        }
        left += TILE_WORD;
        right += right_pitch;
    }
    store_sums(shape, sums, product, c, col);
}

// Does as many rows from `row` on as the shape divides, and returns the first one left.
ALWAYS_INLINE int64_t multiply_rows(NumberType type, Shape shape, const TileProduct *product,
                                    int64_t row, int64_t first_col, int64_t end_col) {
    for (; row + shape.rows <= product->c.rows; row += shape.rows)
        for (int64_t col = first_col; col < end_col; col += PANEL_COLS)
            multiply_block(type, shape, product, row, col);
    return row;
}

ALWAYS_INLINE void multiply_panels(NumberType type, int vectors, const TileProduct *product,
                                   int64_t first_col, int64_t end_col) {
    int rows = vectors == PANEL_VECTORS ? 6 : vectors == 1 ? MOST_ROWS : 8;
    int64_t row = multiply_rows(type, (Shape){rows, vectors}, product, 0, first_col, end_col);
    row = multiply_rows(type, (Shape){4, vectors}, product, row, first_col, end_col);
    if (vectors == PANEL_VECTORS)
        row = multiply_rows(type, (Shape){2, vectors}, product, row, first_col, end_col);
    multiply_rows(type, (Shape){1, vectors}, product, row, first_col, end_col);
}

ALWAYS_INLINE void multiply_as(NumberType type, const TileProduct *product) {
    int64_t cols = product->c.cols;
    int64_t vectors = size_divide_up(cols, LANES);
    int64_t whole = vectors / PANEL_VECTORS * PANEL_COLS;
    int64_t rest = vectors % PANEL_VECTORS;
    if (whole > 0)
        multiply_panels(type, PANEL_VECTORS, product, 0, whole);
    if (rest == 1)
        multiply_panels(type, 1, product, whole, cols);
#if LANES == 16
    if (rest == 2)
        multiply_panels(type, 2, product, whole, cols);
    if (rest == 3)
        multiply_panels(type, 3, product, whole, cols);
#endif
}

static void multiply(const TileProduct *product) {
    if (HAS_BF16 && product->type == TYPE_BF16)
        multiply_as(TYPE_BF16, product);
    else
        multiply_as(TYPE_F32, product);
}

// One row of `a` with `count` rows of b. The operands are read as words of `type`.
ALWAYS_INLINE void dot_block(NumberType type, int count, float *out, Row a, Matrix b) {
    Floats sums[DOT_ROWS] = {0};
    Row words = type == TYPE_BF16 ? (Row){a.data, TYPE_F32, a.size / 2} : a;
    for (int64_t col = 0; col < words.size; col += LANES) {
        Floats left = row_load(words, col);
        UNROLLED
        for (int i = 0; i < count; i++) {
            Row right = {b.data + i * b.pitch, words.type, words.size};
            __builtin_prefetch(right.data + 2 * DOT_ROWS * b.pitch + col * type_size(words.type));
            sums[i] = words_dot(type, sums[i], left, row_load(right, col));
        }
    }
    UNROLLED
    for (int i = 0; i < count; i++)
        out[i] = floats_sum(sums[i]);
}

ALWAYS_INLINE void dot_rows_as(NumberType type, Matrix c, Matrix a, Matrix b) {
    int64_t col = 0;
    for (; col + DOT_ROWS <= c.cols; col += DOT_ROWS)
        for (int64_t row = 0; row < c.rows; row++)
            dot_block(type, DOT_ROWS, matrix_floats(c, row) + col, row_in(a, row),
                      matrix_rows(b, col, DOT_ROWS));
    for (; col < c.cols; col++)
        for (int64_t row = 0; row < c.rows; row++)
            dot_block(type, 1, matrix_floats(c, row) + col, row_in(a, row), matrix_rows(b, col, 1));
}

static void dot_rows(Matrix c, Matrix a, Matrix b) {
    if (HAS_BF16 && a.type == TYPE_BF16 && a.cols % 2 == 0)
        dot_rows_as(TYPE_BF16, c, a, b);
    else
        dot_rows_as(TYPE_F32, c, a, b);
}

void AT_LEVEL(vector_add_multiply)(Tiles *tiles) {
    tiles->multiply = multiply;
    tiles->finish = finish;
    tiles->dot_rows = dot_rows;
    tiles->has_bf16 = HAS_BF16;
}
