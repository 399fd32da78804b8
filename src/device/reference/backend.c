// Puts the reference back end together.
#include "device/reference/kernels.h"

static bool joins_terms(const MatmulArgs *args) {
    return !tensor_exists(args->group_starts);
}

void reference_backend_open(Backend *backend) {
    *backend = (Backend){.description = "reference: scalar kernels on one thread",
                         .shares_host_memory = true,
                         .joins_terms = joins_terms,
                         .free_bytes = host_free_bytes,
                         .allocate = host_allocate,
                         .release = host_release};
    reference_add_attention(backend->kernels);
    reference_add_delta(backend->kernels);
    reference_add_routing(backend->kernels);
    reference_add_layers(backend->kernels);
    reference_add_matrices(backend->kernels);
    reference_add_training(backend->kernels);
}
