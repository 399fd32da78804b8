#include "cli/allocations.h"

#include "base/alloc.h"

#include <dlfcn.h>
#include <errno.h>
#include <jansson.h>
#include <malloc.h>

// Stands in for the C library's, since oneDNN builds its objects in what this returns, unchecked.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    if (alignment < sizeof(void *) || (alignment & (alignment - 1)) != 0)
        return EINVAL;
    *memory = memalign(alignment, bytes);
    alloc_insist(*memory);
    return 0;
}

// Jansson would leave the value out, or call a good file invalid.
static void *allocate_json(size_t bytes) {
    void *memory = malloc(bytes);
    alloc_insist(memory);
    return memory;
}

static void fail_new(void) {
    alloc_insist(false);
}

void allocations_guard(void) {
    json_set_alloc_funcs(allocate_json, free);
    // std::set_new_handler, or else the exception of a C++ library would abort.
    void (*set_handler)(void (*)(void)) = NULL;
    *(void **)&set_handler = dlsym(RTLD_DEFAULT, "_ZSt15set_new_handlerPFvvE");
    if (set_handler)
        set_handler(fail_new);
}
