// Lengths and duplicates of a data set.
#include "data/dataset.h"

#include "base/alloc.h"

static int compare_lengths(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static int compare_hashes(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

int32_t *dataset_lengths(const Dataset *dataset) {
    int32_t *lengths = alloc_zeroed(dataset->records, sizeof *lengths);
    const uint32_t *words = dataset->cache.words;
    for (int64_t i = 0; i < dataset->records; i++, words += sample_stored_words(words))
        lengths[i] = sample_stored_length(words);
    qsort(lengths, dataset->records, sizeof *lengths, compare_lengths);
    return lengths;
}

int64_t lengths_percentile(const int32_t *lengths, int64_t count, int percent) {
    return count > 0 ? lengths[size_divide_up(count * percent, 100) - 1] : 0;
}

int64_t lengths_recommendation(const int32_t *lengths, int64_t count) {
    return size_round_up(size_max(lengths_percentile(lengths, count, 99), 1), 64);
}

uint64_t *dataset_hashes(const Dataset *dataset) {
    uint64_t *hashes = alloc_zeroed(dataset->count, sizeof *hashes);
    for (int64_t i = 0; i < dataset->count; i++) // whole, as samples may differ only after the cut
        hashes[i] = sample_hash(
            (Sample){dataset->samples[i].words, sample_stored_length(dataset->samples[i].words)});
    qsort(hashes, dataset->count, sizeof *hashes, compare_hashes);
    return hashes;
}

int64_t splits_overlap(const Splits *splits) {
    if (!splits->held_out)
        return 0;
    uint64_t *trained = dataset_hashes(splits->train);
    uint64_t *held_out = dataset_hashes(splits->held_out);
    int64_t overlap = 0;
    for (int64_t i = 0; i < splits->held_out->count; i++)
        overlap += bsearch(&held_out[i], trained, splits->train->count, sizeof *trained,
                           compare_hashes) != NULL;
    free(trained);
    free(held_out);
    return overlap;
}
