#include "base/tables.h"

#include "base/alloc.h"

#include <string.h>
#include <xxhash.h>

void number_table_put(NumberTable *table, uint64_t key, int64_t value) {
    if (2 * (table->count + 1) > table->capacity) {
        NumberTable larger = {.count = table->count, .capacity = size_max(2 * table->capacity, 16)};
        larger.slots = alloc_zeroed(larger.capacity, sizeof *larger.slots);
        for (int64_t i = 0; i < table->capacity; i++)
            if (table->slots[i].key != 0)
                *number_table_slot(&larger, table->slots[i].key - 1) = table->slots[i];
        free(table->slots);
        *table = larger;
    }
    TableSlot *slot = number_table_slot(table, key);
    table->count += slot->key == 0;
    *slot = (TableSlot){key + 1, value};
}

void number_table_free(NumberTable *table) {
    free(table->slots);
    *table = (NumberTable){0};
}

typedef struct {
    int64_t value, length;
} Entry;

// Leaves in *key where the string is or belongs.
static int64_t find_value(const StringTable *table, const char *bytes, int64_t length,
                          uint64_t *key) {
    for (*key = XXH3_64bits(bytes, (size_t)length) >> 1;; ++*key) {
        int64_t place = number_table_get(&table->places, *key);
        if (place < 0)
            return -1;
        Entry entry;
        memcpy(&entry, table->entries.bytes + place, sizeof entry);
        if (entry.length == length &&
            memcmp(table->entries.bytes + place + sizeof entry, bytes, (size_t)length) == 0)
            return entry.value;
    }
}

void string_table_put(StringTable *table, const char *bytes, int64_t length, int64_t value) {
    uint64_t key = 0;
    find_value(table, bytes, length, &key);
    number_table_put(&table->places, key, table->entries.length);
    text_append(&table->entries, (const char *)&(Entry){value, length}, sizeof(Entry));
    text_append(&table->entries, bytes, length);
}

int64_t string_table_get(const StringTable *table, const char *bytes, int64_t length) {
    return find_value(table, bytes, length, &(uint64_t){0});
}

void string_table_free(StringTable *table) {
    number_table_free(&table->places);
    text_free(&table->entries);
}
