// Chooses the scales and the integer levels that stand for a block of weights.
#pragma once

#include <stdint.h>

enum { SMALL_BLOCK = 32, LARGE_BLOCK = 256, OFFSET_GROUP = 32, CENTRED_GROUP = 16 };

// weight = scale x level + offset, both f16
typedef struct {
    uint16_t scale, offset;
    uint8_t levels[SMALL_BLOCK];
} SmallBlock;

// These three span the block's range and take the nearest level, without a search.
SmallBlock round_centred(const float *values, int middle); // weight = scale x (level - middle)
SmallBlock round_to_bytes(const float *values);            // the levels are signed
SmallBlock round_with_offset(const float *values, int top);

// Each group of weights has an integer multiple of the block's f16 units as its scale and offset.
typedef struct {
    uint16_t scale_unit, offset_unit;
    int scales[LARGE_BLOCK / CENTRED_GROUP], offsets[LARGE_BLOCK / OFFSET_GROUP];
    uint8_t levels[LARGE_BLOCK];
} LargeBlock;

// `emphasis` multiplies each weight's squared error, and may be NULL.
// weight = scale x level - offset, with levels up to `top` and multiples up to 63
LargeBlock search_with_offsets(const float *values, const float *emphasis, int top);
// weight = scale x (level - 32), with levels up to 63 and multiples from -128 to 127
LargeBlock search_centred(const float *values, const float *emphasis);
