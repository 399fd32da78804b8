// write_kernels TARGET FOLDER: writes each program's source as firn would compile it for a real
// GPU. For sm_* and gfx*, it also compiles one of them through that vendor's module.
#include "base/alloc.h"
#include "base/files.h"
#include "device/gpu/modules.h"
#include "device/gpu/programs.h"

#include <stdio.h>
#include <string.h>

static GpuInfo describe(const char *target) {
    bool is_cuda = string_starts_with(target, "sm_");
    bool is_hip = string_starts_with(target, "gfx");
    GpuInfo info = {.dialect = is_cuda  ? "FIRN_CUDA"
                               : is_hip ? "FIRN_HIP"
                                        : "FIRN_OPENCL",
                    .width = is_cuda  ? 32
                             : is_hip ? 64
                                      : 16,
                    .has_sub_groups = true,
                    .has_matrix_tile = true,
                    .is_gpu = true,
                    .shared_bytes = is_cuda ? 80 << 10 : 64 << 10};
    snprintf(info.target, sizeof info.target, "%s", target);
    return info;
}

static bool write_program(const GpuInfo *info, Program program, const char *folder, Error *error) {
    Text source = {0};
    program_source(info, program, &source);
    char *path = alloc_format("%s/%s-%s-%s-head%d-role%d.cl", folder, program_file_name(program),
                              program.is_bf16 ? "bf16" : "f32",
                              program.tile_mode == TILE_MATRIX ? "matrix" : "portable",
                              program.head, program.role);
    bool ok = file_write(path, source.bytes, source.length, error);
    free(path);
    text_free(&source);
    return ok;
}

static int add_attention(Program *programs, const GpuInfo *info, TileMode mode, NumberType type,
                         int head) {
    bool joins = attention_joins_keys(info, head);
    const int roles[] = {FOR_OUT, FOR_D_Q, joins ? FOR_D_K | FOR_D_V : FOR_D_K, FOR_D_V};
    for (int i = 0; i < COUNT_OF(roles) - joins; i++)
        programs[i] = program_attention(info, mode, type, head, roles[i]);
    return (int)COUNT_OF(roles) - joins;
}

static bool compile_through_module(const GpuInfo *info, Error *error) {
    const GpuDriver *driver = gpu_module_load(info->width == 32 ? "cuda" : "hip", error);
    Text source = {0};
    Text binary = {0};
    program_source(info, program_matmul(info, TILE_MATRIX, TYPE_BF16), &source);
    bool ok = driver && driver->compile(NULL, info, source.bytes, &binary, error) &&
              (string_starts_with(text_string(&binary), "\177ELF") ||
               fail_runtime(error, "the result is no ELF file"));
    text_free(&source);
    text_free(&binary);
    return ok;
}

int main(int count, char **arguments) {
    if (count != 3)
        return ERROR_INPUT;
    GpuInfo info = describe(arguments[1]);
    Program programs[32] = {program_plain(FILE_ELEMENTWISE),
                            program_plain(FILE_ROWS),
                            program_plain(FILE_ROUTING),
                            program_delta_rule(&info, 128),
                            program_matmul(&info, TILE_MATRIX, TYPE_BF16),
                            program_matmul(&info, TILE_PORTABLE, TYPE_BF16),
                            program_matmul(&info, TILE_PORTABLE, TYPE_F32),
                            program_attention(&info, TILE_PORTABLE, TYPE_BF16, 32, FOR_OUT)};
    int total = 8;
    for (int head = 64; head <= 256; head *= 2)
        total += add_attention(programs + total, &info, TILE_MATRIX, TYPE_BF16, head);
    total += add_attention(programs + total, &info, TILE_PORTABLE, TYPE_F32, 32);
    Error error = {0};
    bool ok = true;
    for (int i = 0; ok && i < total; i++)
        ok = write_program(&info, programs[i], arguments[2], &error);
    if (!ok || (info.width > 16 && !compile_through_module(&info, &error)))
        fprintf(stderr, "%s\n", error.message);
    return (int)error.kind;
}
