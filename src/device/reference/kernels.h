// The reference kernels: scalar, on one thread, in double precision, and written to be checked
// by eye against device/ops.h.
#pragma once

#include "device/reference/host.h"

// Each enters its file's kernels in a table.
void reference_add_attention(Kernel *kernels);
void reference_add_layers(Kernel *kernels);
void reference_add_matrices(Kernel *kernels);
void reference_add_training(Kernel *kernels);
