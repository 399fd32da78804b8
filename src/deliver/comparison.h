// How far a model's predictions are from a reference's, on the label tokens of a data set.
#pragma once

#include "base/settings.h"
#include "mesh/mesh.h"

typedef struct {
    // Means over the label tokens:
    double loss, reference_loss;
    double divergence; // KL(reference || model)
    double agreement;  // whether both have the same likeliest token
    int64_t tokens, labels;
} Comparison;

// The reference is compare_to. Each rank holds both models whole, and takes its share of the data.
bool comparison_run(const Settings *settings, Mesh *mesh, Comparison *result, Error *error);
