// Which elements dropout keeps. Every back end computes exactly this function.
#pragma once

#include "base/random.h"

#define DROPOUT_FIRST_FACTOR 0x9E3779B1U
#define DROPOUT_SECOND_FACTOR 0x85EBCA6BU

static inline uint64_t dropout_row_key(uint64_t key, int32_t sample_key, int32_t position) {
    return random_bits(random_bits(key, (uint32_t)sample_key), (uint32_t)position);
}

// An element is kept if its bits are at least this.
static inline uint32_t dropout_threshold(float probability) {
    return probability < 1 ? (uint32_t)((double)probability * 0x1p32) : UINT32_MAX;
}

// All in 32 bits, for vector units and GPUs. The key's upper half enters between the rounds, so
// that no row's mask is a shifted copy of another's.
static inline uint32_t dropout_bits(uint64_t row_key, uint32_t col) {
    uint32_t bits = (col + (uint32_t)row_key) * DROPOUT_FIRST_FACTOR;
    bits = (bits ^ (bits >> 15) ^ (uint32_t)(row_key >> 32)) * DROPOUT_SECOND_FACTOR;
    return (bits ^ (bits >> 13)) * DROPOUT_FIRST_FACTOR;
}
