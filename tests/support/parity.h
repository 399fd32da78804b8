// Training runs of the tiny models against the steps that PyTorch has taken.
#pragma once

#include "support/support.h"

void expect_model_parity(const char *model, bool lora, const char *flags, double loss_tolerance,
                         double norm_tolerance);
// Every architecture, full and LoRA.
void expect_float32_parity(const char *flags);
void expect_bf16_parity(const char *flags);
