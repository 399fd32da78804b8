// Allocates host memory for tensors, and finds out how much of it this process may still have.
#include "device/reference/host.h"

#include "base/alloc.h"
#include "base/strings.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LINE_BYTES = 4096 };

bool host_allocate(void *state, Buffer *buffer, Error *error) {
    (void)state;
    size_t size = (size_t)size_max(buffer->size, 1); // so that even an empty buffer has an address
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return fail_runtime(error, "can't allocate %.1f MiB of memory: %s",
                            (double)buffer->size / (1 << 20), strerror(errno));
    madvise(bytes, size, MADV_HUGEPAGE); // only advice: small pages work too
    int64_t page = sysconf(_SC_PAGESIZE);
    // From all threads, which spreads the pages over a large machine's memory controllers.
#pragma omp parallel for schedule(static) if (buffer->size > (64 << 20))
    for (int64_t offset = 0; offset < buffer->size; offset += page)
        ((volatile char *)bytes)[offset] = 0;
    buffer->handle = bytes;
    return true;
}

void host_release(void *state, Buffer *buffer) {
    (void)state;
    if (buffer->handle != NULL)
        munmap(buffer->handle, (size_t)size_max(buffer->size, 1));
    buffer->handle = NULL;
}

static FILE *open_in(const char *folder, const char *name) {
    char *path = alloc_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    return file;
}

// The number after `label` on the first line that starts with it, if there is one.
static int64_t read_number(const char *folder, const char *name, const char *label,
                           int64_t otherwise) {
    FILE *file = open_in(folder, name);
    if (file == NULL)
        return otherwise;
    int64_t number = otherwise;
    for (char line[LINE_BYTES]; fgets(line, sizeof line, file) != NULL;) {
        if (!string_starts_with(line, label))
            continue;
        char *end = NULL;
        int64_t parsed = strtoll(line + strlen(label), &end, 10);
        if (end != line + strlen(label) && parsed >= 0)
            number = parsed;
        break;
    }
    fclose(file);
    return number;
}

// Where a version of the control groups keeps its figures.
typedef struct {
    const char *mount, *limit, *usage, *active_cache, *inactive_cache;
} GroupFiles;

static const GroupFiles version_1 = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                     "memory.usage_in_bytes", "total_active_file ",
                                     "total_inactive_file "};
static const GroupFiles version_2 = {"/sys/fs/cgroup", "memory.max", "memory.current",
                                     "active_file ", "inactive_file "};

static int64_t group_free_bytes(const char *folder, const GroupFiles *files) {
    int64_t limit = read_number(folder, files->limit, "", INT64_MAX);
    int64_t used = read_number(folder, files->usage, "", 0);
    // The kernel drops the page cache before it kills anything.
    used = size_max(used - read_number(folder, "memory.stat", files->active_cache, 0), 0);
    used = size_max(used - read_number(folder, "memory.stat", files->inactive_cache, 0), 0);
    return size_max(limit - used, 0);
}

// Slurm limits the job's group, which is some levels above that of the task. In a container only
// the upper levels of the path exist.
static int64_t hierarchy_free_bytes(const char *root, const GroupFiles *files, char *group) {
    int64_t least = INT64_MAX;
    for (char *end = group + strlen(group); end != NULL; end = strrchr(group, '/')) {
        *end = '\0';
        char *folder = alloc_format("%s%s%s", root, files->mount, group);
        least = size_min(least, group_free_bytes(folder, files));
        free(folder);
    }
    return least;
}

static int64_t groups_free_bytes(const char *root) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (file == NULL)
        return INT64_MAX;
    int64_t least = INT64_MAX;
    for (char line[LINE_BYTES]; fgets(line, sizeof line, file) != NULL;) { // id:controllers:group
        line[strcspn(line, "\n")] = '\0';
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest == NULL)
            continue;
        if (controllers[0] == '\0')
            least = size_min(least, hierarchy_free_bytes(root, &version_2, rest));
        else if (strstr(controllers, "memory") != NULL)
            least = size_min(least, hierarchy_free_bytes(root, &version_1, rest));
    }
    fclose(file);
    return least;
}

int64_t host_free_bytes_under(const char *root) {
    int64_t available = INT64_MAX;
    if (!size_multiply(read_number(root, "proc/meminfo", "MemAvailable:", -1), 1024, &available))
        available = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return size_min(available, groups_free_bytes(root));
}

int64_t host_free_bytes(const void *state) {
    (void)state;
    int64_t least = host_free_bytes_under("");
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < (rlim_t)INT64_MAX) {
        int64_t mapped = read_number("/proc/self", "status", "VmSize:", 0) * 1024;
        least = size_min(least, size_max((int64_t)limit.rlim_cur - mapped, 0));
    }
    return least;
}
