// The kernels' source text for a device. A program is one file of kernels/ with its sizes fixed.
#pragma once

#include "device/gpu/driver.h"

typedef enum {
    FILE_ELEMENTWISE,
    FILE_ROWS,
    FILE_ROUTING,
    FILE_MATMUL,
    FILE_ATTENTION,
    FILE_DELTA_RULE,
    KERNEL_FILES
} KernelFile;

// These three are as in kernels/.
typedef enum { TILE_PORTABLE, TILE_EMULATED, TILE_MATRIX } TileMode;
enum { FOR_OUT = 1, FOR_D_Q = 2, FOR_D_K = 4, FOR_D_V = 8 };
enum { TILE = 16, MATMUL_SIDE = 64, DELTA_CHUNK = 32, DELTA_SQUARE_COLS = 3 * DELTA_CHUNK + 8 };

typedef struct {
    KernelFile file;
    int threads, arena_bytes;
    int is_bf16, tile_mode, role, head, others;
} Program;

Program program_plain(KernelFile file);
Program program_matmul(const GpuInfo *info, TileMode mode, NumberType type);
Program program_attention(const GpuInfo *info, TileMode mode, NumberType type, int64_t head_size,
                          int role);
// Whether a lane has registers for d_k and d_v at once.
bool attention_joins_keys(const GpuInfo *info, int64_t head_size);
Program program_delta_rule(const GpuInfo *info, int64_t key_size);

const char *program_file_name(Program program);
void program_source(const GpuInfo *info, Program program, Text *source);
