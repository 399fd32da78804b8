// Hash tables that only grow: from 64-bit keys, and from byte strings. Zero is an empty table.
#pragma once

#include "base/strings.h"

typedef struct {
    uint64_t key; // one more than the caller's, so that 0 is a free slot
    int64_t value;
} TableSlot;

typedef struct {
    TableSlot *slots;
    int64_t count, capacity; // a power of two
} NumberTable;

// Any key but UINT64_MAX. Replaces an earlier value.
void number_table_put(NumberTable *table, uint64_t key, int64_t value);
void number_table_free(NumberTable *table);

static inline TableSlot *number_table_slot(const NumberTable *table, uint64_t key) {
    uint64_t mask = (uint64_t)table->capacity - 1;
    uint64_t at = (key * 0x9E3779B97F4A7C15U) >> 32 & mask;
    while (table->slots[at].key != 0 && table->slots[at].key != key + 1)
        at = (at + 1) & mask;
    return &table->slots[at];
}

// -1 if the key is absent.
static inline int64_t number_table_get(const NumberTable *table, uint64_t key) {
    if (table->count == 0)
        return -1;
    const TableSlot *slot = number_table_slot(table, key);
    return slot->key != 0 ? slot->value : -1;
}

typedef struct {
    NumberTable places; // from a hash to an entry; a collision takes the next hash
    Text entries;       // each a value, a length and the bytes
} StringTable;

void string_table_put(StringTable *table, const char *bytes, int64_t length, int64_t value);
int64_t string_table_get(const StringTable *table, const char *bytes, int64_t length); // or -1
void string_table_free(StringTable *table);
