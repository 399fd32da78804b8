#include "base/nf4.h"

#include <math.h>
#include <string.h>

const float nf4_levels[16] = {-1,
                              -0.696192801F,
                              -0.525073051F,
                              -0.394917488F,
                              -0.284441382F,
                              -0.18477343F,
                              -0.0910500363F,
                              0,
                              0.0795802996F,
                              0.160930201F,
                              0.246112302F,
                              0.337915242F,
                              0.440709829F,
                              0.562617004F,
                              0.722956836F,
                              1};

static float scale_of(const float *values, int64_t count) {
    float largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest || isnan(values[i]) ? fabsf(values[i]) : largest;
    return largest;
}

static uint32_t code_of(float value, float inverse) {
    uint32_t code = 0;
    for (int i = 0; i < 15; i++)
        code += value * inverse > (nf4_levels[i] + nf4_levels[i + 1]) / 2;
    return code;
}

void nf4_pack(const float *values, uint32_t block[NF4_WORDS]) {
    float scale = scale_of(values, NF4_VALUES);
    float inverse = 1 / fmaxf(scale, 1e-38F);
    memset(block, 0, NF4_WORDS * sizeof *block);
    for (int i = 0; i < NF4_VALUES; i++)
        block[i / 8] |= code_of(values[i], inverse) << i % 8 * 4;
    memcpy(&block[NF4_WORDS - 1], &scale, sizeof scale);
}

void nf4_round(float *values, int64_t count) {
    float scale = scale_of(values, count);
    float inverse = 1 / fmaxf(scale, 1e-38F);
    for (int64_t i = 0; i < count; i++)
        values[i] = nf4_levels[code_of(values[i], inverse)] * scale;
}
