// The searches minimise a squared error in which large weights count more. They fit a line from
// levels to weights for each group, from several starts, and then try the multiples near that line.
#include "formats/gguf/rounding.h"

#include "base/number_type.h"

#include <math.h>
#include <stdbool.h>

// The nearest integer from `low` to `high`, in a form that vectorises: adding 1.5 x 2^23 leaves the
// rounded value in the lowest bits.
static inline int nearest(float value, int low, int high) {
    enum { ZERO = 0x4B400000 };
    union {
        float value;
        int32_t bits;
    } shifted = {value + 0x1.8p23F};
    int32_t bits = shifted.bits < ZERO + low ? ZERO + low : shifted.bits;
    return (bits > ZERO + high ? ZERO + high : bits) - ZERO;
}

static float reciprocal(float value) {
    return fabsf(value) > 1e-30F ? 1 / value : 0;
}

// The value of the largest magnitude.
static float extreme_of(const float *values, int count) {
    float extreme = 0;
    for (int i = 0; i < count; i++)
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    return extreme;
}

static void find_range(const float *values, int count, float *low, float *high) {
    *low = *high = values[0];
    for (int i = 1; i < count; i++) {
        *low = values[i] < *low ? values[i] : *low;
        *high = values[i] > *high ? values[i] : *high;
    }
}

static SmallBlock round_small(const float *values, float scale, float offset, int low, int high) {
    SmallBlock block = {f16_from_float(scale), f16_from_float(offset)};
    float inverse = reciprocal(scale);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        int level = (int)((values[i] - offset) * inverse + (0.5F - (float)low));
        block.levels[i] = (uint8_t)(level > high - low ? high - low : level);
    }
    return block;
}

// The extreme weight gets the lowest level, since that side has one more.
SmallBlock round_centred(const float *values, int middle) {
    return round_small(values, extreme_of(values, SMALL_BLOCK) / (float)-middle, 0, -middle,
                       middle - 1);
}

SmallBlock round_to_bytes(const float *values) {
    SmallBlock block =
        round_small(values, fabsf(extreme_of(values, SMALL_BLOCK)) / 127, 0, -127, 127);
    for (int i = 0; i < SMALL_BLOCK; i++)
        block.levels[i] -= 127;
    return block;
}

SmallBlock round_with_offset(const float *values, int top) {
    float low;
    float high;
    find_range(values, SMALL_BLOCK, &low, &high);
    return round_small(values, (high - low) / (float)top, low, 0, top);
}

typedef struct {
    const float *values;
    int count, low, high; // of the weights; the range of the levels
    float importance[OFFSET_GROUP];
    float total, weighted_values; // the sums of importance, and of importance x value
} Group;

// weight = scale x level - offset
typedef struct {
    float scale, offset;
} Line;

// Sums over a group, each term times its importance.
typedef struct {
    float levels, squares, products; // level; level^2; level x value
} Moments;

static Group group_create(const float *block, const float *emphasis, int index, int count, int low,
                          int high) {
    const float *values = block + index * count;
    Group group = {values, count, low, high};
    float energy = 0;
    for (int i = 0; i < count; i++)
        energy += values[i] * values[i];
    float typical = sqrtf(energy / (float)count);
    float inverse = reciprocal(typical);
    for (int i = 0; i < count; i++) {
        group.importance[i] =
            (1 + fabsf(values[i]) * inverse) * (emphasis ? emphasis[index * count + i] : 1);
        group.total += group.importance[i];
        group.weighted_values += group.importance[i] * values[i];
    }
    return group;
}

// Of the levels that are nearest on a line.
static Moments take_moments(const Group *group, Line line) {
    float inverse = reciprocal(line.scale);
    float levels = 0;
    float squares = 0;
    float products = 0;
#pragma omp simd reduction(+ : levels, squares, products)
    for (int i = 0; i < group->count; i++) {
        float level =
            (float)nearest((group->values[i] + line.offset) * inverse, group->low, group->high);
        float weighted = group->importance[i] * level;
        levels += weighted;
        squares += weighted * level;
        products += weighted * group->values[i];
    }
    return (Moments){levels, squares, products};
}

// The error, less a part that is the same for all lines.
static double error_of(const Group *group, Moments moments, Line line) {
    double scale = line.scale;
    double offset = line.offset;
    return scale * (scale * moments.squares - 2 * (offset * moments.levels + moments.products)) +
           offset * (offset * group->total + 2.0 * group->weighted_values);
}

// Least squares for given levels. The format has no negative offsets.
static Line fit_line(const Group *group, Moments moments) {
    double spread =
        (double)group->total * moments.squares - (double)moments.levels * moments.levels;
    if (group->low == 0 && spread > 1e-4 * group->total * moments.squares) {
        double scale = ((double)group->total * moments.products -
                        (double)moments.levels * group->weighted_values) /
                       spread;
        double offset = (scale * moments.levels - group->weighted_values) / group->total;
        if (offset >= 0 && scale >= 0)
            return (Line){(float)scale, (float)offset};
    }
    float scale = moments.squares > 0 ? moments.products / moments.squares : 0;
    return (Line){group->low == 0 && scale < 0 ? 0 : scale, 0};
}

typedef struct {
    Line line;
    double error;
} Best;

static void try_start(const Group *group, Line start, Best *best) {
    Moments moments = take_moments(group, start);
    Line fitted = fit_line(group, moments);
    double error = error_of(group, moments, fitted);
    if (error < best->error)
        *best = (Best){fitted, error};
}

// The starts leave each end of the range a little inside or outside the levels.
static Line best_offset_line(const Group *group) {
    static const float margins[] = {-0.25F, 0, 0.25F, 0.5F};
    enum { MARGINS = sizeof margins / sizeof *margins };
    float low;
    float high;
    find_range(group->values, group->count, &low, &high);
    low = low > 0 ? 0 : low;
    Best best = {{(high - low) / (float)group->high, -low}};
    best.error = error_of(group, take_moments(group, best.line), best.line);
    for (int i = 0; i < MARGINS * MARGINS; i++) {
        float below = margins[i / MARGINS];
        float scale = (high - low) / ((float)group->high + below + margins[i % MARGINS]);
        try_start(group, (Line){scale, -low - below * scale}, &best);
    }
    try_start(group, best.line, &best);
    return best.line;
}

static Line best_centred_line(const Group *group) {
    float extreme = extreme_of(group->values, group->count);
    Best best = {.error = INFINITY};
    for (int i = -10; i <= 3; i++)
        try_start(group, (Line){extreme / ((float)group->low - 0.25F * (float)i), 0}, &best);
    return best.line;
}

typedef struct {
    int scale, offset;
} Multiples;

// Takes the best multiples of `unit` next to a line, and the levels for them.
static Multiples settle(const Group *group, Line line, Line unit, Multiples least, Multiples most,
                        uint8_t *levels) {
    Multiples centre = {nearest(line.scale * reciprocal(unit.scale), least.scale, most.scale),
                        nearest(line.offset * reciprocal(unit.offset), least.offset, most.offset)};
    Multiples chosen = centre;
    Best best = {.error = INFINITY};
    for (int i = 0; i < 9; i++) {
        Multiples tried = {centre.scale + i / 3 - 1, centre.offset + i % 3 - 1};
        if (tried.scale < least.scale || tried.scale > most.scale || tried.offset < least.offset ||
            tried.offset > most.offset)
            continue;
        Line stored = {unit.scale * (float)tried.scale, unit.offset * (float)tried.offset};
        double error = error_of(group, take_moments(group, stored), stored);
        if (error < best.error) {
            best = (Best){stored, error};
            chosen = tried;
        }
    }
    float inverse = reciprocal(best.line.scale);
    for (int i = 0; i < group->count; i++)
        levels[i] = (uint8_t)(nearest((group->values[i] + best.line.offset) * inverse, group->low,
                                      group->high) -
                              group->low);
    return chosen;
}

// Never zero for a value that isn't: a tiny block then keeps a few levels.
static uint16_t unit_for(float value) {
    uint16_t unit = f16_from_float(value);
    bool is_coarse = (unit & 0x7C00) == 0; // a subnormal f16, where rounding down would clip
    return unit + (is_coarse && fabsf(f16_to_float(unit)) < fabsf(value));
}

LargeBlock search_with_offsets(const float *values, const float *emphasis, int top) {
    enum { GROUPS = LARGE_BLOCK / OFFSET_GROUP, MOST = 63 };
    Group groups[GROUPS];
    Line lines[GROUPS];
    Line largest = {0};
    for (int i = 0; i < GROUPS; i++) {
        groups[i] = group_create(values, emphasis, i, OFFSET_GROUP, 0, top);
        lines[i] = best_offset_line(&groups[i]);
        largest =
            (Line){fmaxf(largest.scale, lines[i].scale), fmaxf(largest.offset, lines[i].offset)};
    }
    LargeBlock block = {unit_for(largest.scale / MOST), unit_for(largest.offset / MOST)};
    Line unit = {f16_to_float(block.scale_unit), f16_to_float(block.offset_unit)};
    for (int i = 0; i < GROUPS; i++) {
        Multiples chosen = settle(&groups[i], lines[i], unit, (Multiples){0, 0},
                                  (Multiples){MOST, MOST}, block.levels + i * OFFSET_GROUP);
        block.scales[i] = chosen.scale;
        block.offsets[i] = chosen.offset;
    }
    return block;
}

LargeBlock search_centred(const float *values, const float *emphasis) {
    enum { GROUPS = LARGE_BLOCK / CENTRED_GROUP };
    Group groups[GROUPS];
    float scales[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        groups[i] = group_create(values, emphasis, i, CENTRED_GROUP, -32, 31);
        scales[i] = best_centred_line(&groups[i]).scale;
    }
    LargeBlock block = {unit_for(extreme_of(scales, GROUPS) / -128)};
    Line unit = {f16_to_float(block.scale_unit), 0};
    for (int i = 0; i < GROUPS; i++)
        block.scales[i] = settle(&groups[i], (Line){scales[i], 0}, unit, (Multiples){-128, 0},
                                 (Multiples){127, 0}, block.levels + i * CENTRED_GROUP)
                              .scale;
    return block;
}
