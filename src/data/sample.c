#include "data/sample.h"

#include "base/alloc.h"

#include <xxhash.h>

void sample_store(Text *out, const int32_t *ids, const int32_t *labels, int64_t length) {
    bool own_labels = false;
    for (int64_t i = 0; i < length; i++)
        own_labels |= labels[i] != IGNORED_LABEL && labels[i] != ids[i];
    text_append(out, (const char *)&(uint32_t){(uint32_t)length | (own_labels ? OWN_LABELS : 0)},
                4);
    text_append(out, (const char *)ids, 4 * length);
    uint32_t *words = (uint32_t *)(out->bytes + out->length) - length;
    for (int64_t i = 0; i < length; i++)
        words[i] |= labels[i] != IGNORED_LABEL ? TRAINED : 0;
    if (own_labels)
        text_append(out, (const char *)labels, 4 * length);
}

Sample sample_view(const uint32_t *words, int64_t max_length) {
    int32_t length = (int32_t)size_min(sample_stored_length(words), max_length);
    uint32_t labels = 0;
#pragma omp simd reduction(+ : labels)
    for (int32_t i = 1; i < length; i++)
        labels += words[1 + i] / TRAINED;
    return (Sample){words, length, (int32_t)labels};
}

uint64_t sample_hash(Sample sample) {
    uint64_t hash = XXH3_64bits(sample.words + 1, 4 * (size_t)sample.length);
    if (sample.words[0] & OWN_LABELS)
        hash = XXH3_64bits_withSeed(sample.words + 1 + sample_stored_length(sample.words),
                                    4 * (size_t)sample.length, hash);
    return hash;
}
