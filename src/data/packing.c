#include "data/packing.h"

#include "base/alloc.h"
#include "base/random.h"

// The rows that are still open, listed by the room that they have left.
typedef struct {
    int64_t *heads;   // for each room, a row counted from 1, or 0
    int64_t *nexts;   // for each row, likewise
    uint64_t *filled; // a bit for each room whose list isn't empty
    int64_t length;
} OpenRows;

static void put_row(OpenRows *open, int64_t row, int64_t room) {
    open->nexts[row] = open->heads[room];
    open->heads[room] = row + 1;
    open->filled[room / 64] |= 1ULL << room % 64;
}

// The row with the least room that is at least *room, which is set to it; or -1.
static int64_t take_row(OpenRows *open, int64_t *room) {
    uint64_t wanted = UINT64_MAX << *room % 64;
    for (int64_t word = *room / 64; word <= open->length / 64; word++, wanted = UINT64_MAX) {
        if (!(open->filled[word] & wanted))
            continue;
        *room = 64 * word + __builtin_ctzll(open->filled[word] & wanted);
        int64_t row = open->heads[*room] - 1;
        open->heads[*room] = open->nexts[row];
        open->filled[word] &= ~((uint64_t)(open->heads[*room] == 0) << *room % 64);
        return row;
    }
    *room = open->length;
    return -1;
}

static int64_t *longest_first(const Dataset *dataset, int64_t length, bool shuffle, uint64_t seed) {
    int64_t *drawn = alloc_zeroed(shuffle ? dataset->count : 0, sizeof *drawn);
    int64_t *sorted = alloc_zeroed(dataset->count, sizeof *sorted);
    int64_t *places = alloc_zeroed(length + 2, sizeof *places);
    if (shuffle)
        random_permutation(random_key(seed, "packing"), drawn, dataset->count);
    for (int64_t i = 0; i < dataset->count; i++)
        places[dataset->samples[i].length - 1]++;
    for (int64_t i = length; i >= 0; i--)
        places[i] += places[i + 1];
    for (int64_t i = 0; i < dataset->count; i++) {
        int64_t sample = shuffle ? drawn[i] : i;
        sorted[places[dataset->samples[sample].length]++] = sample;
    }
    free(places);
    free(drawn);
    return sorted;
}

// Renumbers the rows by their first sample, and lists their members.
static void gather(Packing *packing, int64_t *row_of, int64_t count) {
    int64_t *numbers = alloc_zeroed(packing->rows, sizeof *numbers); // from 1
    packing->starts = alloc_zeroed(packing->rows + 2, sizeof(int64_t));
    for (int64_t i = 0, seen = 0; i < count; i++) {
        if (numbers[row_of[i]] == 0)
            numbers[row_of[i]] = ++seen;
        row_of[i] = numbers[row_of[i]];
        packing->starts[row_of[i] + 1]++;
    }
    for (int64_t row = 1; row <= packing->rows; row++)
        packing->starts[row + 1] += packing->starts[row];
    for (int64_t i = 0; i < count; i++)
        packing->members[packing->starts[row_of[i]]++] = i;
    free(numbers);
}

Packing packing_create(const Dataset *dataset, int64_t length, bool shuffle, uint64_t seed) {
    Packing packing = {.members = longest_first(dataset, length, shuffle, seed)};
    int64_t *row_of = alloc_zeroed(dataset->count, sizeof *row_of);
    OpenRows open = {alloc_zeroed(length + 1, sizeof(int64_t)),
                     alloc_zeroed(dataset->count, sizeof(int64_t)),
                     alloc_zeroed(length / 64 + 1, sizeof(uint64_t)), length};
    for (int64_t i = 0; i < dataset->count; i++) {
        int64_t sample = packing.members[i];
        int64_t room = dataset->samples[sample].length;
        int64_t row = take_row(&open, &room);
        row_of[sample] = row >= 0 ? row : packing.rows++;
        put_row(&open, row_of[sample], room - dataset->samples[sample].length);
    }
    free(open.heads);
    free(open.nexts);
    free(open.filled);
    gather(&packing, row_of, dataset->count);
    free(row_of);
    return packing;
}

void packing_free(Packing *packing) {
    free(packing->starts);
    free(packing->members);
    *packing = (Packing){0};
}
