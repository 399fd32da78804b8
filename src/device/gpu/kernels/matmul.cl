// Matrix products, plain and grouped. A group of four sub-groups makes a 64 x 64 block of c, each
// of them 2 x 2 tiles. `own` is c's column, so that neighbouring lanes write neighbouring elements.

#define SIDE 64
#define DEPTH 32
#define PITCH (DEPTH + PACK)

typedef struct {
    View c, a, b;
    i64 first_row;
} Product;

// GROUP_X counts blocks of rows. Where groups cut c's rows it finds its group; else that is
// GROUP_Z.
FUNCTION Product own_product(View c, View a, View b, View starts, bool a_transposed) {
    Product product = {c, a, b, GROUP_X * SIDE};
    i64 groups = starts.rows - 1;
    if (starts.type && a_transposed) {
        i64 first = indices_of(starts)[GROUP_Z];
        product.a = view_rows(a, first, indices_of(starts)[GROUP_Z + 1] - first);
        product.b = view_rows(b, first, product.a.rows);
        product.c = view_rows(c, c.rows / groups * GROUP_Z, c.rows / groups);
    } else if (starts.type) {
        Piece piece = piece_in_slot(starts, GROUP_X, SIDE);
        product.a = view_rows(a, piece.first, piece.count);
        product.c = view_rows(c, piece.first, piece.count);
        product.b = view_rows(b, b.rows / groups * piece.segment, b.rows / groups);
        product.first_row = 0;
    }
    return product;
}

// To rows that run along the depth.
FUNCTION void stage_operand(SHARED Element *block, View view, i64 first, i64 first_depth,
                            bool depth_is_rows) {
    if (depth_is_rows)
        stage(block, PITCH, view, first_depth, DEPTH, first, SIDE, true);
    else
        stage(block, PITCH, view, first, SIDE, first_depth, DEPTH, false);
}

KERNEL matmul(TENSOR(c), TENSOR(a), TENSOR(b), TENSOR(bias), TENSOR(starts), i64 a_transposed,
              i64 b_transposed, i64 accumulate, float scale) {
    SHARED_ARENA(arena);
    View OPEN(c), OPEN(a), OPEN(b), OPEN(bias), OPEN(starts);
    SHARED Element *a_block = (SHARED Element *)arena;
    SHARED Element *b_block = a_block + SIDE * PITCH;
    Product own = own_product(c, a, b, starts, a_transposed);
    i64 depth = own.c.rows <= 0 ? 0 : a_transposed ? own.a.rows : own.a.cols;
    int row = SUB_GROUP / 2 * 2 * TILE;
    int col = SUB_GROUP % 2 * 2 * TILE;
    Sums sums[2][2];
    EACH(i, 4)
        sums_clear(&sums[i / 2][i % 2]);
    for (i64 first = 0; first < depth; first += DEPTH) {
        stage_operand(a_block, own.a, own.first_row, first, a_transposed);
        stage_operand(b_block, own.b, GROUP_Y * SIDE, first, !b_transposed);
        sync_group();
        EACH(k, DEPTH / TILE)
            EACH(j, 2) {
                Operand x = operand_load(b_block + (col + j * TILE) * PITCH + k * TILE, PITCH);
                EACH(i, 2)
                    tile_multiply(&sums[i][j], &x, a_block + (row + i * TILE) * PITCH + k * TILE,
                                  PITCH, 1);
            }
        sync_group();
    }
    EACH(tile, 4)
        EACH(i, HELD) {
            i64 at_row = own.first_row + row + tile / 2 * TILE + along_of(LANE, i);
            i64 at_col = GROUP_Y * SIDE + col + tile % 2 * TILE + own_of(LANE, i);
            if (at_row < own.c.rows && at_col < c.cols)
                set(own.c, at_row, at_col,
                    scale * sums[tile / 2][tile % 2].at[i] +
                        (bias.type ? get(bias, 0, at_col) : 0) +
                        (accumulate ? get(own.c, at_row, at_col) : 0));
        }
}
