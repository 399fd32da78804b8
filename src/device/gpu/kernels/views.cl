// Tensors as kernels see them, read and written four neighbouring elements at a time.

enum { ABSENT, F32, BF16 }; // indices count as F32

// As in launch.c.
typedef struct {
    i64 offset, rows, cols, stride;
    int type;
    int is_wide; // whether each row starts on 16 bytes
} Place;

typedef struct {
    GLOBAL char *data;
    i64 rows, cols, stride;
    int type, is_wide;
} View;

typedef struct {
    float at[4];
} Quad;

FUNCTION View view_of(GLOBAL char *base, Place place) {
    View view = {base + place.offset, place.rows, place.cols,
                 place.stride,        place.type, place.is_wide};
    return view;
}

// A kernel declares TENSOR(x) among its parameters, and gets its view with `View OPEN(x);`.
#define TENSOR(name) GLOBAL char *name##_base, Place name##_place
#define OPEN(name) name = view_of(name##_base, name##_place)

FUNCTION GLOBAL char *address_of(View view, i64 row, i64 col) {
    return view.data + (row * view.stride + col) * (view.type == BF16 ? 2 : 4);
}

FUNCTION View view_rows(View view, i64 first, i64 count) {
    view.data = address_of(view, first, 0);
    view.rows = count;
    return view;
}

FUNCTION View view_cols(View view, i64 first, i64 count) {
    view.data = address_of(view, 0, first);
    view.cols = count;
    view.is_wide = view.is_wide && first % 8 == 0;
    return view;
}

FUNCTION u32 bf16_bits(float value) {
    u32 bits = float_bits(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

FUNCTION float get(View view, i64 row, i64 col) {
    GLOBAL char *address = address_of(view, row, col);
    return view.type == BF16 ? float_from_bits((u32) * (GLOBAL u16 *)address << 16)
                             : *(GLOBAL float *)address;
}

FUNCTION void set(View view, i64 row, i64 col, float value) {
    if (view.type == BF16)
        *(GLOBAL u16 *)address_of(view, row, col) = (u16)bf16_bits(value);
    else
        *(GLOBAL float *)address_of(view, row, col) = value;
}

FUNCTION GLOBAL int *indices_of(View view) {
    return (GLOBAL int *)view.data;
}

FUNCTION Quad quad_of(float value) {
    Quad quad = {{value, value, value, value}};
    return quad;
}

// `col` is a multiple of 4. What lies past the view's ends is zero, as is all of an absent view.
FUNCTION Quad load(View view, i64 row, i64 col) {
    Quad quad = quad_of(0);
    if (row >= view.rows)
        return quad;
    if (!view.is_wide || col + 4 > view.cols) {
        EACH(i, 4)
            quad.at[i] = col + i < view.cols ? get(view, row, col + i) : 0;
    } else if (view.type == BF16) {
        uint2 words = *(GLOBAL uint2 *)address_of(view, row, col);
        quad.at[0] = float_from_bits(words.x << 16);
        quad.at[1] = float_from_bits(words.x & 0xFFFF0000U);
        quad.at[2] = float_from_bits(words.y << 16);
        quad.at[3] = float_from_bits(words.y & 0xFFFF0000U);
    } else {
        float4 values = *(GLOBAL float4 *)address_of(view, row, col);
        quad.at[0] = values.x;
        quad.at[1] = values.y;
        quad.at[2] = values.z;
        quad.at[3] = values.w;
    }
    return quad;
}

// Leaves out what lies past the view's ends.
FUNCTION void store(View view, i64 row, i64 col, Quad quad) {
    if (row >= view.rows)
        return;
    if (!view.is_wide || col + 4 > view.cols) {
        EACH(i, 4) {
            if (col + i < view.cols)
                set(view, row, col + i, quad.at[i]);
        }
    } else if (view.type == BF16) {
        uint2 words;
        words.x = bf16_bits(quad.at[0]) | bf16_bits(quad.at[1]) << 16;
        words.y = bf16_bits(quad.at[2]) | bf16_bits(quad.at[3]) << 16;
        *(GLOBAL uint2 *)address_of(view, row, col) = words;
    } else {
        float4 values;
        values.x = quad.at[0];
        values.y = quad.at[1];
        values.z = quad.at[2];
        values.w = quad.at[3];
        *(GLOBAL float4 *)address_of(view, row, col) = values;
    }
}

FUNCTION Quad quad_sum(Quad a, Quad b) {
    EACH(i, 4)
        a.at[i] += b.at[i];
    return a;
}

FUNCTION Quad quad_scaled(Quad quad, float factor) {
    EACH(i, 4)
        quad.at[i] *= factor;
    return quad;
}

FUNCTION float quad_dot(Quad a, Quad b) {
    return a.at[0] * b.at[0] + a.at[1] * b.at[1] + (a.at[2] * b.at[2] + a.at[3] * b.at[3]);
}

FUNCTION void update(View view, i64 row, i64 col, Quad quad, bool accumulate) {
    store(view, row, col, accumulate ? quad_sum(quad, load(view, row, col)) : quad);
}

// Gives each thread a quad of the view, as `row` and `col`, and ends those that have none.
#define TAKE_QUAD(view)                                                                            \
    i64 row = (GROUP_X * THREADS + THREAD) / ((view.cols + 3) / 4);                                \
    i64 col = (GROUP_X * THREADS + THREAD) % ((view.cols + 3) / 4) * 4;                            \
    if (row >= view.rows)                                                                          \
    return

// Where teams share rows: the one that this thread's team has, which may lie past the last; and a
// loop over this thread's quads of it.
#define TEAM_ROW(team) ((GROUP_X * THREADS + THREAD) / (team))
#define EACH_QUAD(col, cols, team)                                                                 \
    for (i64 col = THREAD % (team)*4; col < (cols); col += 4 * (team))

// The sample or the group with that row. `starts` has one more entry than there are of them.
FUNCTION i64 segment_of(View starts, i64 row) {
    i64 low = 0;
    for (i64 high = starts.rows - 1; high - low > 1;) {
        i64 middle = (low + high) / 2;
        if (indices_of(starts)[middle] <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}

// As in reference/segments.h.
typedef struct {
    int index, first, end, prefix_first, prefix_end, heirs_end_index, heirs_end;
} Segment;

FUNCTION Segment segment_at(View starts, View families, i64 index) {
    i64 head = families.type ? indices_of(families)[2 * index] : index;
    i64 after = families.type && head == index ? indices_of(families)[2 * index + 1] : index + 1;
    Segment segment = {(int)index,
                       indices_of(starts)[index],
                       indices_of(starts)[index + 1],
                       indices_of(starts)[head],
                       indices_of(starts)[head < index ? head + 1 : index],
                       (int)after,
                       indices_of(starts)[after]};
    return segment;
}

typedef struct {
    i64 segment, first, count; // the count is 0 or less for a slot without a piece
} Piece;

// Segments are cut into pieces of `size` rows. Those of segment s have the slots from
// starts[s] / size + s on, so the host can bound the slots without reading the starts.
FUNCTION Piece piece_in_slot(View starts, i64 slot, int size) {
    i64 low = 0;
    for (i64 high = starts.rows - 1; high - low > 1;) {
        i64 middle = (low + high) / 2;
        if (indices_of(starts)[middle] / size + middle <= slot)
            low = middle;
        else
            high = middle;
    }
    i64 first = indices_of(starts)[low] + (slot - indices_of(starts)[low] / size - low) * size;
    Piece piece = {low, first, least(indices_of(starts)[low + 1] - first, size)};
    return piece;
}

FUNCTION float sigmoid(float x) {
    return 1 / (1 + exp(-x));
}
