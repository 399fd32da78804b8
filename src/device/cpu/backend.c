// Puts the CPU back end together.
#include "device/cpu/cpu.h"

#include <stdio.h>

static void close_cpu(void *state) {
    Cpu *cpu = state;
    onednn_close(cpu->onednn);
    free(cpu);
}

static void open_vectors(CpuLevel level, Kernel *kernels, Tiles *tiles) {
#ifdef __x86_64__
    if (level >= CPU_AVX512)
        vector_open_avx512(kernels, tiles);
    else if (level == CPU_AVX512F)
        vector_open_avx512f(kernels, tiles);
    else if (level == CPU_AVX2)
        vector_open_avx2(kernels, tiles);
#endif
    if (level == CPU_PORTABLE)
        vector_open_portable(kernels, tiles);
}

bool cpu_backend_open(Backend *backend, int threads, Error *error) {
    static const char *const labels[CPU_LEVELS] = {"portable", "AVX2", "AVX-512", "AVX-512 bf16",
                                                   "AVX-512 bf16 and AMX"};
    CpuLevel level;
    if (!cpu_choose_level(&level, error))
        return false;
    Onednn *onednn = onednn_open(level, error);
    if (!onednn)
        return false;
    Cpu *cpu = alloc_zeroed(1, sizeof *cpu);
    *cpu = (Cpu){.threads = threads, .onednn = onednn};
    reference_backend_open(backend);
    open_vectors(level, backend->kernels, &cpu->tiles);
    cpu_add_matmul(backend->kernels);
    // In f32, oneDNN 2.6 reaches 60% of the tile primitive's speed on Zen.
    cpu->onednn_f32 = level == CPU_PORTABLE;
    cpu->onednn_bf16 = cpu->tiles.has_bf16;
    // Where a product is added to its result, as with LoRA, the tile primitive is up to 20% ahead.
    cpu->onednn_adds = level != CPU_AVX512;
    backend->state = cpu;
    backend->close = close_cpu;
    backend->has_bf16 = cpu->tiles.has_bf16;
    snprintf(backend->description, sizeof backend->description,
             "cpu, %d thread%s: %s kernels, fused attention, oneDNN %s", threads,
             threads == 1 ? "" : "s", labels[level], onednn_version(onednn));
    return true;
}
