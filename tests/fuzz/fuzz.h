// What the libFuzzer targets share.
#pragma once

#include "base/alloc.h"
#include "base/files.h"

#include <stdio.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Writes a file in the folder that FIRN_FUZZ_FOLDER names, and returns that folder.
static inline const char *fuzz_write(const char *name, const uint8_t *data, size_t size) {
    const char *folder = getenv("FIRN_FUZZ_FOLDER");
    INVARIANT(folder);
    char *path = path_join(folder, name);
    FILE *file = fopen(path, "we");
    INVARIANT(file && fwrite(data, 1, size, file) == size);
    fclose(file);
    free(path);
    return folder;
}
