#include "records.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_write("data.bin", data, size);
    fuzz_records("data.idx", data, size);
    return 0;
}
