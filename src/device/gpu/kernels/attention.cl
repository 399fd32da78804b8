// Fused causal attention, forward and backward. No scores leave the registers.
//
// A sub-group owns 16 tokens of one head and walks over blocks of the others that they meet. It
// owns queries for the output and for d_q, and keys for d_k and d_v, so each result has one writer.
//
// The host defines ROLE, a sum of the flags below; HEAD, the head size rounded up; and OTHERS, the
// tokens of a block, at most 64.

#define FOR_OUT 1
#define FOR_D_Q 2
#define FOR_D_K 4
#define FOR_D_V 8

#define OWNS_KEYS (ROLE >= FOR_D_K)
#define NEEDS_D_SCORES (ROLE & (FOR_D_Q | FOR_D_K))
#define OWNED (THREADS / WIDTH * TILE)
#define PITCH (HEAD + PACK)
#define PARTS (OTHERS / TILE)
// A CPU takes its steps as they come, so that one program serves all head sizes.
#define STEPS (IS_GPU ? HEAD / TILE : (int)(head_size + TILE - 1) / TILE)

// Queries go with d_out, and keys with values. The own pair is staged only in bf16.
typedef struct {
    View first, second;
    SHARED Element *first_block, *second_block;
} Pair;

FUNCTION Pair pair_of(View first, View second, i64 head, i64 head_size, SHARED Element *blocks,
                      int rows) {
    Pair pair = {view_cols(first, head * head_size, head_size),
                 view_cols(second, head * head_size, head_size), blocks, blocks + rows * PITCH};
    return pair;
}

// products[own, other] = the own tokens' channels . the other ones'
FUNCTION void meet(Sums *products, View own, SHARED Element *own_block, SHARED Element *other_block,
                   i64 head_size) {
    EACH(part, PARTS)
        sums_clear(&products[part]);
    EACH(step, STEPS) {
#if IS_BF16
        Operand x = operand_load(own_block + SUB_GROUP * TILE * PITCH + step * TILE, PITCH);
#else
        Operand x = operand_fetch(own, GROUP_X * OWNED + SUB_GROUP * TILE, step * TILE);
#endif
        EACH(part, PARTS)
            tile_multiply(&products[part], &x, other_block + part * TILE * PITCH + step * TILE,
                          PITCH, 1);
    }
}

// result[own, channel] += weights[own, other] block[other, channel]
FUNCTION void mix(Sums *result, const Sums *weights, SHARED Element *block, i64 head_size,
                  SHARED float *spare) {
    EACH(part, PARTS) {
        Operand x = operand_from_sums(&weights[part], spare);
        EACH(step, STEPS)
            tile_multiply(&result[step], &x, block + part * TILE * PITCH + step * TILE, 1, PITCH);
    }
}

// What a lane knows of one of its own tokens.
typedef struct {
    int token, low, high;        // it meets the others from low up to high
    int prefix_low, prefix_high; // and a query also these
    float largest, sum;          // forward: the running softmax
    float log_sum, expected;     // backward, of a query; `expected` is d_out . out
} Own;

FUNCTION Own own_token(i64 token, i64 tokens, View starts, View families, i64 past) {
    Own own = {(int)token, 0, 0, 0, 0, LOWEST, 0, 0, 0};
    if (token < tokens) {
        Segment segment = segment_at(starts, families, segment_of(starts, token));
        own.low = OWNS_KEYS ? (int)token : segment.first;
        own.high = OWNS_KEYS ? segment.heirs_end : (int)(past + token + 1);
        own.prefix_low = OWNS_KEYS ? 0 : segment.prefix_first;
        own.prefix_high = OWNS_KEYS ? 0 : segment.prefix_end;
    }
    return own;
}

// Where the tokens from `first` to `last` meet others, as their `own_token` but for all of them.
FUNCTION Own all_tokens(i64 first, i64 last, i64 tokens, View starts, View families, i64 past) {
    Own all = own_token(first, tokens, starts, families, past);
    Segment segment = segment_at(starts, families, segment_of(starts, last));
    // An heir's prefix may be among the keys.
    i64 reaching = OWNS_KEYS && segment.prefix_first < segment.first && segment.prefix_end > first
                       ? segment.prefix_end - 1
                       : last;
    all.high = own_token(reaching, tokens, starts, families, past).high;
    return all;
}

#define OTHER_OF(part, i) ((part)*TILE + along_of(LANE, i))
#define MEETS(part, i) (met[OWN_SLOT(i)] >> OTHER_OF(part, i) & 1)

#if OTHERS > 32
typedef u64 Bits;
#else
typedef u32 Bits;
#endif

// A bit for each of a block's tokens from `first` on that lies before `end`.
FUNCTION Bits bits_before(int end, int first) {
    return end <= first ? 0 : end - first >= OTHERS ? ~(Bits)0 : ((Bits)1 << (end - first)) - 1;
}

// A block of a prefix ends at `limit`; what follows has its own turn.
FUNCTION Bits tokens_met(const Own *own, int first, int limit) {
    return bits_before(limit, first) &
           (bits_before(own->high, first) ^ bits_before(own->low, first) ^
            bits_before(own->prefix_high, first) ^ bits_before(own->prefix_low, first));
}

// Turns the scores into weights, and shrinks what was summed under a lower maximum.
FUNCTION void update_softmax(Own *own, Sums *scores, Sums *result, const Bits *met, float scale,
                             i64 head_size, SHARED float *spare) {
    float largest[OWNS];
    EACH(slot, OWNS)
        largest[slot] = own[slot].largest;
    EACH(part, PARTS)
        EACH(i, HELD) {
            scores[part].at[i] *= scale;
            largest[OWN_SLOT(i)] =
                fmax(largest[OWN_SLOT(i)], MEETS(part, i) ? scores[part].at[i] : LOWEST);
        }
    float kept[OWNS];
    EACH(slot, OWNS) {
        largest[slot] = own_reduce(largest[slot], true, spare);
        kept[slot] = exp(own[slot].largest - largest[slot]);
        own[slot].largest = largest[slot];
        own[slot].sum *= kept[slot];
    }
    EACH(part, PARTS)
        EACH(i, HELD) {
            scores[part].at[i] =
                MEETS(part, i) ? exp(scores[part].at[i] - largest[OWN_SLOT(i)]) : 0;
            own[OWN_SLOT(i)].sum += scores[part].at[i];
        }
    EACH(step, STEPS)
        EACH(i, HELD)
            result[step].at[i] *= kept[OWN_SLOT(i)];
}

FUNCTION void write_result(View out, const Sums *result, const Own *own, i64 head_size) {
    EACH(step, STEPS)
        EACH(i, HELD) {
            int channel = step * TILE + along_of(LANE, i);
            if (own[OWN_SLOT(i)].token < out.rows && channel < out.cols)
                set(out, own[OWN_SLOT(i)].token, channel,
                    ROLE == FOR_OUT ? result[step].at[i] / own[OWN_SLOT(i)].sum
                                    : result[step].at[i]);
        }
}

// GROUP_X counts the own tokens' blocks, and GROUP_Y their heads. `first_out` is the output, d_q or
// d_k; `second_out` is d_v. `expected` is [tokens, heads].
KERNEL attention(TENSOR(q), TENSOR(k), TENSOR(v), TENSOR(d_out), TENSOR(log_sums), TENSOR(expected),
                 TENSOR(starts), TENSOR(families), TENSOR(first_out), TENSOR(second_out),
                 i64 head_size, i64 past, float scale) {
    SHARED_ARENA(arena);
    SHARED_ARRAY float spare[SPARE_FLOATS];
    SHARED_ARRAY float of_others[2][OTHERS]; // log_sum and `expected`, where those are queries
    View OPEN(q), OPEN(k), OPEN(v), OPEN(d_out), OPEN(log_sums), OPEN(expected), OPEN(starts),
        OPEN(families), OPEN(first_out), OPEN(second_out);
    SHARED Element *other_blocks = (SHARED Element *)arena;
    SHARED Element *own_blocks = other_blocks + 2 * OTHERS * PITCH;
    i64 group = q.cols / k.cols;
    i64 first_token = GROUP_X * OWNED;
    Pair mine =
        pair_of(OWNS_KEYS ? k : q, OWNS_KEYS ? v : d_out, GROUP_Y, head_size, own_blocks, OWNED);
#if IS_BF16
    stage(mine.first_block, PITCH, mine.first, first_token, OWNED, 0, STEPS * TILE, false);
    if (NEEDS_D_SCORES)
        stage(mine.second_block, PITCH, mine.second, first_token, OWNED, 0, STEPS * TILE, false);
#endif
    Own own[OWNS];
    EACH(slot, OWNS) {
        own[slot] = own_token(first_token + SUB_GROUP * TILE + OWN_IN_SLOT(slot), q.rows, starts,
                              families, past);
        if (ROLE == FOR_D_Q && own[slot].token < q.rows) {
            own[slot].log_sum = get(log_sums, GROUP_Y, own[slot].token);
            own[slot].expected = get(expected, own[slot].token, GROUP_Y);
        }
    }
    Own all = all_tokens(first_token, least(first_token + OWNED, q.rows) - 1, q.rows, starts,
                         families, past);
    int prefix_blocks = (all.prefix_high - all.prefix_low + OTHERS - 1) / OTHERS;
    int blocks = prefix_blocks + (all.high - all.low + OTHERS - 1) / OTHERS;
    Sums result[HEAD / TILE];
    Sums d_v[ROLE & FOR_D_V ? HEAD / TILE : 1];
    EACH(step, STEPS) {
        sums_clear(&result[step]);
        sums_clear(&d_v[ROLE & FOR_D_V ? step : 0]);
    }
    for (int turn = 0; turn < blocks * (OWNS_KEYS ? group : 1); turn++) {
        int block = turn % blocks - prefix_blocks;
        int first = block < 0 ? all.prefix_low + turn % blocks * OTHERS : all.low + block * OTHERS;
        Bits met[OWNS];
        EACH(slot, OWNS)
            met[slot] = tokens_met(&own[slot], first, block < 0 ? all.prefix_high : all.high);
        i64 head = OWNS_KEYS ? GROUP_Y * group + turn / blocks : GROUP_Y / group;
        Pair others = pair_of(OWNS_KEYS ? q : k, OWNS_KEYS ? d_out : v, head, head_size,
                              other_blocks, OTHERS);
        stage(others.first_block, PITCH, others.first, first, OTHERS, 0, STEPS * TILE, false);
        stage(others.second_block, PITCH, others.second, first, OTHERS, 0, STEPS * TILE, false);
        for (int i = THREAD; OWNS_KEYS && i < OTHERS && first + i < q.rows; i += THREADS) {
            of_others[0][i] = get(log_sums, head, first + i);
            of_others[1][i] = get(expected, first + i, head);
        }
        sync_group();
        Sums weights[PARTS];
        meet(weights, mine.first, mine.first_block, others.first_block, head_size);
#if ROLE == FOR_OUT
        update_softmax(own, weights, result, met, scale, head_size, spare);
        mix(result, weights, others.second_block, head_size, spare);
#else
        EACH(part, PARTS)
            EACH(i, HELD) {
                float log_sum =
                    OWNS_KEYS ? of_others[0][OTHER_OF(part, i)] : own[OWN_SLOT(i)].log_sum;
                weights[part].at[i] =
                    MEETS(part, i) ? exp(scale * weights[part].at[i] - log_sum) : 0;
            }
#if ROLE & FOR_D_V
        mix(d_v, weights, others.second_block, head_size, spare);
#endif
#if NEEDS_D_SCORES
        Sums d_scores[PARTS];
        meet(d_scores, mine.second, mine.second_block, others.second_block, head_size);
        EACH(part, PARTS)
            EACH(i, HELD) {
                float mean =
                    OWNS_KEYS ? of_others[1][OTHER_OF(part, i)] : own[OWN_SLOT(i)].expected;
                d_scores[part].at[i] =
                    MEETS(part, i) ? scale * weights[part].at[i] * (d_scores[part].at[i] - mean)
                                   : 0;
            }
        mix(result, d_scores, others.first_block, head_size, spare);
#endif
#endif
        sync_group();
    }
#if ROLE == FOR_OUT
    EACH(slot, OWNS) {
        own[slot].sum = own_reduce(own[slot].sum, false, spare);
        if (own[slot].token < q.rows && along_of(LANE, 0) == 0)
            set(log_sums, GROUP_Y, own[slot].token, own[slot].largest + log(own[slot].sum));
    }
#endif
    if (ROLE != FOR_D_V)
        write_result(view_cols(first_out, GROUP_Y * head_size, head_size), result, own, head_size);
    if (ROLE & FOR_D_V)
        write_result(view_cols(second_out, GROUP_Y * head_size, head_size), d_v, own, head_size);
}
