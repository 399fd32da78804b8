#include "deliver/sampling.h"

#include "base/alloc.h"

#include <math.h>

typedef struct {
    float weight;
    int32_t id;
} Candidate;

static int heaviest_first(const void *a, const void *b) {
    const Candidate *left = a;
    const Candidate *right = b;
    if (left->weight != right->weight)
        return left->weight < right->weight ? 1 : -1;
    return left->id - right->id;
}

static bool samples(const Settings *settings) {
    if (settings->temperature == 0 || settings->do_sample != SWITCH_AUTO)
        return settings->temperature > 0 && settings->do_sample == SWITCH_ON;
    return settings_given(settings, "temperature") || settings->top_k > 0 || settings->top_p < 1;
}

// Temperature, then top_k, then top_p, as in transformers.
int32_t sampling_pick(const Settings *settings, const float *logits, int64_t count, double draw) {
    int32_t best = 0;
    for (int32_t id = 0; id < count; id++) {
        if (!isfinite(logits[id]))
            return -1;
        best = logits[id] > logits[best] ? id : best;
    }
    if (!samples(settings))
        return best;
    Candidate *candidates = alloc_zeroed(count, sizeof *candidates);
    for (int32_t id = 0; id < count; id++)
        candidates[id] =
            (Candidate){(float)exp((logits[id] - logits[best]) / settings->temperature), id};
    if (settings->top_k > 0 || settings->top_p < 1)
        qsort(candidates, count, sizeof *candidates, heaviest_first);
    if (settings->top_k > 0)
        count = size_min(count, settings->top_k);
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += candidates[i].weight;
    double kept = candidates[0].weight;
    int64_t end = 1;
    for (; end < count && kept < settings->top_p * total; end++)
        kept += candidates[end].weight;
    int64_t chosen = 0;
    for (double left = draw * kept; chosen + 1 < end && left >= candidates[chosen].weight; chosen++)
        left -= candidates[chosen].weight;
    int32_t id = candidates[chosen].id;
    free(candidates);
    return id;
}
