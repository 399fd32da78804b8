// NF4 (Dettmers et al., arXiv 2305.14314), with bitsandbytes' blocks and levels: 64 values share
// their largest magnitude, and each is the nearest of 16 fractions of it.
#pragma once

#include <stdint.h>

// A block is 8 words of codes, the first value in the lowest bits, and then the scale's bits.
enum { NF4_VALUES = 64, NF4_WORDS = 9 };

extern const float nf4_levels[16];

void nf4_pack(const float *values, uint32_t block[NF4_WORDS]);
// Replaces values by what packing them as one block would give back.
void nf4_round(float *values, int64_t count);
