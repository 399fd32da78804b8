// The matrix tile: a sub-group adds x y^T to 16 x 16 sums, over a depth of 16.
//
//     sums[own, along] += x[own, depth] y[along, depth]
//
// On every vendor's instruction, one operand is spread over the lanes as the sums are. That one is
// x here, so sums can be the next product's x without leaving their registers.
//
// The host defines IS_BF16 and TILE_MODE:
//   TILE_MATRIX    the instruction that goes with WIDTH: DPAS, mma.sync or MFMA
//   TILE_EMULATED  scalar code that takes each element from the lane and the register in which that
//                  instruction expects it
//   TILE_PORTABLE  plain scalar code; float32 always has this

#define TILE_PORTABLE 0
#define TILE_EMULATED 1
#define TILE_MATRIX 2

#define TILE 16
#define HELD (TILE * TILE / WIDTH) // elements of a tile in one lane

// Element i of a lane is sums[own_of, along_of], x[own_of, along_of] and y[y_along_of, y_depth_of].
// The holder functions go the other way, as the vendor's manual has it, to lane * HELD + i.
#if WIDTH == 32

// PTX, mma.m16n8k16, twice: x is A, and y is B.
#define OWNS 2 // the different `own` of a lane
#define OWN_SLOT(i) ((i) / 2 % 2)
#define FIRST_PARTNER 1 // lanes with the same `own` differ in this bit and the next
#define own_of(lane, i) ((lane) / 4 + 8 * OWN_SLOT(i))
#define along_of(lane, i) ((lane) % 4 * 2 + (i) % 2 + (i) / 4 * 8)
#define y_along_of(lane, i) ((lane) / 4 + (i) / 4 * 8)
#define y_depth_of(lane, i) ((lane) % 4 * 2 + (i) % 2 + (i) / 2 % 2 * 8)
#define x_holder(row, k)                                                                           \
    (((row) % 8 * 4 + (k) % 8 / 2) * HELD + (k) % 2 + (row) / 8 * 2 + (k) / 8 * 4)
#define y_holder(col, k)                                                                           \
    (((col) % 8 * 4 + (k) % 8 / 2) * HELD + (k) % 2 + (k) / 8 * 2 + (col) / 8 * 4)

#elif WIDTH == 64

// CDNA, v_mfma_f32_16x16x16_bf16: x is B, and y is A.
#define OWNS 1
#define OWN_SLOT(i) 0
#define FIRST_PARTNER 16
#define own_of(lane, i) ((lane) % 16)
#define along_of(lane, i) ((lane) / 16 * 4 + (i))
#define y_along_of(lane, i) ((lane) % 16)
#define y_depth_of(lane, i) ((lane) / 16 * 4 + (i))
#define x_holder(col, k) (((col) + (k) / 4 * 16) * HELD + (k) % 4)
#define y_holder(row, k) (((row) + (k) / 4 * 16) * HELD + (k) % 4)

#else

// cl_intel_subgroup_matrix_multiply_accumulate, 8 x 16 x 16, twice: x is b, and y is a.
#define OWNS 1
#define OWN_SLOT(i) 0
#define FIRST_PARTNER 0
#define own_of(lane, i) (lane)
#define along_of(lane, i) (i)
#define y_along_of(lane, i) (i)
#define y_depth_of(lane, i) (lane)
#define x_holder(col, k) ((col)*HELD + (k))
#define y_holder(row, k) ((k)*HELD + (row))

#endif

#define OWN_IN_SLOT(slot) own_of(LANE, 2 * (slot))

// Over the lanes that have the same `own`.
FUNCTION float own_reduce(float value, bool takes_largest, SHARED float *spare) {
#if FIRST_PARTNER
    value = combined(value, from_lane(value, FIRST_PARTNER, spare), takes_largest);
    value = combined(value, from_lane(value, 2 * FIRST_PARTNER, spare), takes_largest);
#endif
    return value;
}

#if IS_BF16
typedef u16 Element;
#define element_value(element) float_from_bits((u32)(element) << 16)
#define element_from(value) ((u16)bf16_bits(value))
#else
typedef float Element;
#define element_value(element) (element)
#define element_from(value) (value)
#endif

// Elements in 16 bytes. Rows in shared memory are padded by as many, to spread them over the banks.
#define PACK ((int)(16 / sizeof(Element)))

// The whole group copies a block of a view to rows of `pitch` elements, or with `flips` its
// transpose. What lies past the view's ends is zero. `cols` and first_col are multiples of PACK.
FUNCTION void stage(SHARED Element *block, int pitch, View view, i64 first_row, int rows,
                    i64 first_col, int cols, bool flips) {
#if WIDTH == 16 && IS_GPU
#pragma unroll 1 // else Intel's compiler keeps each turn's addresses in registers, and spills
#endif
    for (int i = THREAD; i < rows * (cols / PACK); i += THREADS) {
        int row = i / (cols / PACK);
        int col = i % (cols / PACK) * PACK;
        i64 count = first_row + row < view.rows ? view.cols - first_col - col : 0;
        GLOBAL Element *from = (GLOBAL Element *)address_of(view, first_row + row, first_col + col);
        union {
            uint4 whole;
            Element each[16 / sizeof(Element)];
        } pack;
        if (view.is_wide && count >= PACK) {
            pack.whole = *(GLOBAL uint4 *)from;
        } else {
            EACH(j, PACK)
                pack.each[j] = j < count ? from[j] : 0;
        }
        if (flips) {
            EACH(j, PACK)
                block[(col + j) * pitch + row] = pack.each[j];
        } else {
            *(SHARED uint4 *)(block + row * pitch + col) = pack.whole;
        }
    }
}

typedef struct {
    float at[HELD];
} Sums;

FUNCTION void sums_clear(Sums *sums) {
    EACH(i, HELD)
        sums->at[i] = 0;
}

// Of the element i that a lane loads. x lies in rows of `pitch`; y has a step for each index.
#define x_place(lane, i, pitch) (own_of(lane, i) * (pitch) + along_of(lane, i))
#define y_place(lane, i, along_step, depth_step)                                                   \
    (y_along_of(lane, i) * (along_step) + y_depth_of(lane, i) * (depth_step))

#if TILE_MODE == TILE_MATRIX

#define SPARE_FLOATS THREADS

typedef struct {
    u32 pairs[HELD / 2];
} Operand;

FUNCTION Operand operand_load(SHARED const Element *x, int pitch) {
    Operand operand;
    EACH(i, HELD / 2)
        operand.pairs[i] = *(SHARED const u32 *)(x + x_place(LANE, 2 * i, pitch));
    return operand;
}

FUNCTION Operand operand_from_sums(const Sums *sums, SHARED float *spare) {
    Operand operand;
    EACH(i, HELD / 2)
        operand.pairs[i] = bf16_bits(sums->at[2 * i]) | bf16_bits(sums->at[2 * i + 1]) << 16;
    return operand;
}

#if defined(FIRN_OPENCL)
// Older compilers have it, but don't declare it.
float8 __attribute__((overloadable))
intel_sub_group_bf16_bf16_matrix_mad_k16(short8 a, int8 b, float8 sums);
#endif

FUNCTION void tile_multiply(Sums *sums, const Operand *x, SHARED const Element *y, int along_step,
                            int depth_step) {
    float *s = sums->at;
    const u32 *own = x->pairs;
#if defined(FIRN_OPENCL)
#define Y(i) (short)y[y_place(LANE, 8 * part + (i), along_step, depth_step)]
    int8 b = as_int8((uint8)(own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]));
    EACH(part, 2) {
        short8 a = (short8)(Y(0), Y(1), Y(2), Y(3), Y(4), Y(5), Y(6), Y(7));
        float *t = s + 8 * part;
        float8 c = intel_sub_group_bf16_bf16_matrix_mad_k16(
            a, b, (float8)(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]));
        t[0] = c.s0, t[1] = c.s1, t[2] = c.s2, t[3] = c.s3;
        t[4] = c.s4, t[5] = c.s5, t[6] = c.s6, t[7] = c.s7;
    }
#else
    u32 other[HELD / 2];
    EACH(i, HELD / 2) {
        const Element *first = y + y_place(LANE, 2 * i, along_step, depth_step);
        other[i] = depth_step == 1 ? *(const u32 *)first : first[0] | (u32)first[depth_step] << 16;
    }
#if defined(FIRN_CUDA)
    EACH(part, 2)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(s[4 * part]), "+f"(s[4 * part + 1]), "+f"(s[4 * part + 2]), "+f"(s[4 * part + 3])
            : "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]), "r"(other[2 * part]),
              "r"(other[2 * part + 1]));
#else
    typedef u32 Words __attribute__((ext_vector_type(2)));
    typedef short Halves __attribute__((ext_vector_type(4)));
    typedef float Floats __attribute__((ext_vector_type(4)));
    Words a = {other[0], other[1]};
    Words b = {own[0], own[1]};
    Floats c = {s[0], s[1], s[2], s[3]};
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Halves, a),
                                                  __builtin_bit_cast(Halves, b), c, 0, 0, 0);
    EACH(i, 4)
        s[i] = c[i];
#endif
#endif
}

#else

#define SPARE_FLOATS (THREADS * HELD)

// The whole rows of x that this lane's sums need.
typedef struct {
    float rows[OWNS][TILE];
} Operand;

FUNCTION Operand operand_load(SHARED const Element *x, int pitch) {
    Operand operand;
    EACH(slot, OWNS)
        EACH(k, TILE) {
#if TILE_MODE == TILE_EMULATED
            int holder = x_holder(OWN_IN_SLOT(slot), k);
            operand.rows[slot][k] = element_value(x[x_place(holder / HELD, holder % HELD, pitch)]);
#else
            operand.rows[slot][k] = element_value(x[OWN_IN_SLOT(slot) * pitch + k]);
#endif
        }
    return operand;
}

// Straight from global memory, where float32 leaves no room in shared memory.
FUNCTION Operand operand_fetch(View x, i64 first_row, i64 first_col) {
    Operand operand;
    EACH(slot, OWNS)
        EACH(k, TILE / 4) {
            Quad quad = load(x, first_row + OWN_IN_SLOT(slot), first_col + 4 * k);
            EACH(i, 4)
                operand.rows[slot][4 * k + i] = quad.at[i];
        }
    return operand;
}

FUNCTION Operand operand_from_sums(const Sums *sums, SHARED float *spare) {
    Operand operand;
    EACH(i, HELD)
        spare[THREAD * HELD + i] = element_value(element_from(sums->at[i]));
    sync_group();
    EACH(slot, OWNS)
        EACH(k, TILE)
            operand.rows[slot][k] = spare[SUB_GROUP * TILE * TILE + x_holder(OWN_IN_SLOT(slot), k)];
    sync_group();
    return operand;
}

FUNCTION void tile_multiply(Sums *sums, const Operand *x, SHARED const Element *y, int along_step,
                            int depth_step) {
    EACH(i, HELD) {
        float sum = 0;
        EACH(k, TILE) {
#if TILE_MODE == TILE_EMULATED
            int holder = y_holder(along_of(LANE, i), k);
            int place = y_place(holder / HELD, holder % HELD, along_step, depth_step);
#else
            int place = along_of(LANE, i) * along_step + k * depth_step;
#endif
            sum += x->rows[OWN_SLOT(i)][k] * element_value(y[place]);
        }
        sums->at[i] += sum;
    }
}

#endif
