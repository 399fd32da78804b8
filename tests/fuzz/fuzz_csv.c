#include "records.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_records(size % 2 ? "data.csv" : "data.tsv", data, size);
    return 0;
}
