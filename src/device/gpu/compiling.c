// Compiles programs when they are first needed, and keeps them on disk. A lock on each file lets
// one rank compile while the others wait.
#include "device/gpu/gpu.h"

#include "base/files.h"
#include "base/random.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

// A file holds the binary and then its hash.
static bool read_cached(const char *path, Text *binary) {
    uint64_t hash = 0;
    if (file_read(path, binary, &(Error){0}) && binary->length > (int64_t)sizeof hash) {
        memcpy(&hash, binary->bytes + binary->length - sizeof hash, sizeof hash);
        text_truncate(binary, binary->length - (int64_t)sizeof hash);
        if (hash == XXH3_64bits(binary->bytes, binary->length))
            return true;
    }
    text_free(binary);
    return false;
}

// A cache that can't be written only costs time.
static void write_cached(const char *path, Text *binary) {
    uint64_t hash = XXH3_64bits(binary->bytes, binary->length);
    text_append(binary, (const char *)&hash, sizeof hash);
    file_write(path, binary->bytes, binary->length, &(Error){0});
    text_truncate(binary, binary->length - (int64_t)sizeof hash);
}

static int take_lock(const char *path) {
    char *lock_path = alloc_format("%s.lock", path);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock >= 0)
        flock(lock, LOCK_EX);
    free(lock_path);
    return lock;
}

static bool find_binary(Gpu *gpu, Program program, const Text *source, Text *binary, Error *error) {
    const GpuInfo *info = &gpu->info;
    if (!gpu->cache_folder || !folder_create(gpu->cache_folder, &(Error){0}))
        return gpu->driver->compile(gpu->context, info, source->bytes, binary, error);
    uint64_t key = XXH3_64bits(source->bytes, source->length);
    key = random_key(random_key(random_key(key, info->target), info->compiler), FIRN_VERSION);
    char *path = alloc_format("%s/%s-%016" PRIx64 ".bin", gpu->cache_folder,
                              program_file_name(program), key);
    bool ok = read_cached(path, binary);
    int lock = ok ? -1 : take_lock(path);
    if (!ok && !(ok = read_cached(path, binary)) &&
        (ok = gpu->driver->compile(gpu->context, info, source->bytes, binary, error)))
        write_cached(path, binary);
    if (lock >= 0)
        close(lock);
    free(path);
    return ok;
}

static void *load_program(Gpu *gpu, Program program, Error *error) {
    Text source = {0};
    Text binary = {0};
    program_source(&gpu->info, program, &source);
    void *handle = find_binary(gpu, program, &source, &binary, error)
                       ? gpu->driver->load(gpu->context, &binary, error)
                       : NULL;
    if (!handle)
        error_context(error, "the %s kernels for %s", program_file_name(program), gpu->info.name);
    text_free(&source);
    text_free(&binary);
    return handle;
}

static void *find_loaded(const Gpu *gpu, Program program, const char *name) {
    for (int64_t i = 0; i < gpu->loaded_count; i++)
        if (memcmp(&gpu->loaded[i].program, &program, sizeof program) == 0 &&
            strcmp(gpu->loaded[i].name, name) == 0)
            return gpu->loaded[i].handle;
    return NULL;
}

static void *keep(Gpu *gpu, Loaded loaded) {
    gpu->loaded =
        alloc_grow(gpu->loaded, &gpu->loaded_capacity, gpu->loaded_count + 1, sizeof loaded);
    if (loaded.handle)
        gpu->loaded[gpu->loaded_count++] = loaded;
    return loaded.handle;
}

void *gpu_kernel(Gpu *gpu, Program program, const char *name, Error *error) {
    void *kernel = find_loaded(gpu, program, name);
    if (kernel)
        return kernel;
    void *whole = find_loaded(gpu, program, "");
    if (!whole)
        whole = keep(gpu, (Loaded){program, "", load_program(gpu, program, error)});
    if (whole)
        kernel = gpu->driver->find_kernel(gpu->context, whole, name, program.arena_bytes, error);
    return keep(gpu, (Loaded){program, name, kernel});
}
