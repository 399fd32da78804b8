#include "records.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_records("data.jsonl", data, size);
    fuzz_records(size % 2 ? "data.txt" : "data.fasta", data, size);
    return 0;
}
