// The gated delta rule in chunks, all in f32. Chunks start at a segment's first token. A task
// takes one sample, or a shared prefix with all its heirs, which each start from its last state.
//
// With G the running sum of g in a chunk and L[t,s] = exp(G[t] - G[s]) for s <= t, the chunk's
// changes D solve (I + A) D = beta (V - e^G K S), where A[t,s] = beta[t] (K K^T)[t,s] L[t,s] for
// s < t. Then out = e^G Q S + (Q K^T L) D, and S becomes e^G[last] S + K^T (e^(G[last] - G) D).
#pragma once

#include "device/cpu/vector/level.h"
#include "device/reference/segments.h"

enum { CHUNK = 32, SQUARE = 0 /* as a number of columns: one for each token */ };

typedef struct {
    const DeltaRuleArgs *args;
    const Tiles *tiles;
    int64_t keys, values; // a head's sizes
    int64_t key_heads, group;
} DeltaHeads;

typedef struct {
    const DeltaHeads *heads;
    char *left, *right; // room for operands
    int64_t first, tokens, head;
    float sums[CHUNK], strengths[CHUNK]; // G and beta
    float kept[CHUNK], lasting[CHUNK];   // e^G and e^(G[last] - G)
    // Those with a row for each token have as many rows as the chunk.
    Matrix q, k;                      // [tokens, keys]
    Matrix decays, overlaps, inverse; // [tokens, tokens]: L, K K^T L, and the inverse of I + A
    Matrix recalled, missed, changes, work; // [tokens, values]: K S, V - e^G K S, and D
} Chunk;

static inline DeltaHeads delta_heads_of(const Cpu *cpu, const DeltaRuleArgs *args) {
    int64_t heads = args->gates.cols / 2;
    int64_t key_heads = args->k.cols / args->key_size;
    return (DeltaHeads){args,      &cpu->tiles,      args->key_size, args->v.cols / heads,
                        key_heads, heads / key_heads};
}

// A chunk's rows of a tensor that has `width` columns for each head.
static inline Matrix chunk_part(const Chunk *chunk, Tensor tensor, int64_t head, int64_t width) {
    return matrix_part(matrix_of(tensor), chunk->first, chunk->tokens, head * width, width);
}

typedef enum { PLAIN = 0, LEFT_TRANSPOSED = 1, RIGHT_TRANSPOSED = 2, ADDED = 4 } ProductForm;

#define chunk_carve AT_LEVEL(chunk_carve)
#define chunk_carve_rows AT_LEVEL(chunk_carve_rows)
#define chunk_multiply AT_LEVEL(chunk_multiply)
#define chunk_scale AT_LEVEL(chunk_scale)
#define chunk_solve AT_LEVEL(chunk_solve)
#define chunk_scores AT_LEVEL(chunk_scores)
#define chunk_advance AT_LEVEL(chunk_advance)

// For the tokens from `first` on, up to `end` or a chunk's size.
Chunk chunk_carve(const DeltaHeads *heads, CpuCarver *carver, int64_t head, int64_t first,
                  int64_t end);
Matrix chunk_carve_rows(const Chunk *chunk, CpuCarver *carver, int64_t cols);
void chunk_multiply(const Chunk *chunk, Matrix c, Matrix a, Matrix b, int form);
// to[t] = sign * factors[t] * from[t]; without factors, a copy that converts.
void chunk_scale(Matrix to, Matrix from, const float *factors, float sign);
// Fills in all of the chunk but q and `work`, from the state before it.
void chunk_solve(Chunk *chunk, Matrix state);
// Also fills in q. scores = Q K^T L
void chunk_scores(const Chunk *chunk, Matrix scores);
// Leaves e^(G[last] - G) D in `work`. `after` may be `before`.
void chunk_advance(const Chunk *chunk, Matrix before, Matrix after);
