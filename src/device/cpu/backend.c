// Puts the CPU back end together.
#include "device/backend.h"

bool cpu_backend_open(Backend *backend, int threads, Error *error) {
    (void)threads;
    (void)error;
    reference_backend_open(backend);
    return true;
}
