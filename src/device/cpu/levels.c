// Finds out which instruction sets this processor has.
#include "device/cpu/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_amx(void) {
    enum { BF16_AND_TILE = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned words[4] = {0};
    return __get_cpuid_count(7, 0, &words[0], &words[1], &words[2], &words[3]) &&
           (words[3] & BF16_AND_TILE) == BF16_AND_TILE &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

CpuLevel cpu_best_level(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return CPU_PORTABLE;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return CPU_AVX2;
    if (!__builtin_cpu_supports("avx512bf16"))
        return CPU_AVX512F;
    return has_amx() ? CPU_AMX : CPU_AVX512;
}
#else
CpuLevel cpu_best_level(void) {
    return CPU_PORTABLE;
}
#endif

const char *cpu_level_name(CpuLevel level) {
    static const char *const names[CPU_LEVELS] = {"portable", "avx2", "avx512f", "avx512", "amx"};
    return names[level];
}

bool cpu_choose_level(CpuLevel *level, Error *error) {
    const char *limit = getenv("FIRN_CPU_ISA");
    CpuLevel best = cpu_best_level();
    *level = best;
    if (!limit || !*limit)
        return true;
    for (CpuLevel named = 0; named < CPU_LEVELS; named++)
        if (strcmp(limit, cpu_level_name(named)) == 0) {
            *level = named < best ? named : best;
            return true;
        }
    return fail_input(error,
                      "FIRN_CPU_ISA is \"%s\". Unset it, or use portable, avx2, avx512f, avx512 "
                      "or amx.",
                      limit);
}
