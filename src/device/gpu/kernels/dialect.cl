// What differs between OpenCL C, CUDA and HIP. Every kernel file is compiled after this one.
//
// The host defines one of FIRN_OPENCL, FIRN_CUDA and FIRN_HIP, and:
//   WIDTH           the lanes of a sub-group: 16, 32 or 64
//   HAS_SUB_GROUPS  if 0, lanes talk through shared memory
//   IS_GPU          if 0, nothing is unrolled, which would only slow the compiler
//   THREADS         of a group
//   ARENA_BYTES     the shared memory of SHARED_ARENA
// Whatever involves other lanes must be reached by all threads of a group.

#if defined(FIRN_OPENCL)

typedef long i64;
typedef ulong u64;
#if HAS_SUB_GROUPS
#define SUB_GROUP_SIZE __attribute__((intel_reqd_sub_group_size(WIDTH)))
#define native_shuffle(value, mask) intel_sub_group_shuffle_xor(value, (uint)(mask))
#else
#define SUB_GROUP_SIZE
#endif
#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) SUB_GROUP_SIZE void
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define SHARED_ARRAY __local
#define SHARED_ARENA(name) __local float4 name[ARENA_BYTES / 16]
#define THREAD ((int)get_local_id(0))
#define GROUP_X ((i64)get_group_id(0))
#define GROUP_Y ((i64)get_group_id(1))
#define GROUP_Z ((i64)get_group_id(2))
#define GROUPS_X ((i64)get_num_groups(0))
#define sync_group() barrier(CLK_LOCAL_MEM_FENCE)
#define float_from_bits(bits) as_float((uint)(bits))
#define float_bits(value) as_uint(value)

#else

typedef long long i64;
typedef unsigned long long u64;
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED
#define SHARED_ARRAY __shared__
#if defined(FIRN_CUDA)
// Without the 1, the compiler spills registers to fit more groups on a multiprocessor.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 1) void
#define SHARED_ARENA(name) extern __shared__ float4 name[] // a fixed one would end at 48 KiB
#define native_shuffle(value, mask) __shfl_xor_sync(0xFFFFFFFFU, value, mask)
#else
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define SHARED_ARENA(name) __shared__ float4 name[ARENA_BYTES / 16]
#define native_shuffle(value, mask) __shfl_xor(value, mask)
#endif
#define THREAD ((int)threadIdx.x)
#define GROUP_X ((i64)blockIdx.x)
#define GROUP_Y ((i64)blockIdx.y)
#define GROUP_Z ((i64)blockIdx.z)
#define GROUPS_X ((i64)gridDim.x)
#define sync_group() __syncthreads()
#define float_from_bits(bits) __uint_as_float(bits)
#define float_bits(value) __float_as_uint(value)

#endif

typedef unsigned short u16;
typedef unsigned int u32;

#if IS_GPU
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif

#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
#define LANE (THREAD % WIDTH)
#define SUB_GROUP (THREAD / WIDTH)
#define LOWEST (-3e38f)

FUNCTION i64 least(i64 a, i64 b) {
    return a < b ? a : b;
}

FUNCTION i64 greatest(i64 a, i64 b) {
    return a > b ? a : b;
}

// `spare` has a float for each thread.
FUNCTION float from_lane(float value, int mask, SHARED float *spare) {
#if HAS_SUB_GROUPS
    return native_shuffle(value, mask);
#else
    spare[THREAD] = value;
    sync_group();
    value = spare[THREAD ^ mask];
    sync_group();
    return value;
#endif
}

FUNCTION float combined(float a, float b, bool takes_largest) {
    return takes_largest ? fmax(a, b) : a + b;
}

// A team is a power of two of neighbouring threads. All its members get the same bits.
FUNCTION float team_reduce(float value, int team, bool takes_largest, SHARED float *spare) {
    for (int mask = 1; mask < team && mask < WIDTH; mask *= 2)
        value = combined(value, from_lane(value, mask, spare), takes_largest);
    spare[THREAD] = value;
    sync_group();
    int first = THREAD & -team;
    value = ((SHARED volatile float *)spare)[first]; // else PoCL 7 reads it after the barrier
    for (int other = WIDTH; other < team; other += WIDTH)
        value = combined(value, spare[first + other], takes_largest);
    sync_group();
    return value;
}

#define team_sum(value, team, spare) team_reduce(value, (int)(team), false, spare)
#define team_largest(value, team, spare) team_reduce(value, (int)(team), true, spare)
