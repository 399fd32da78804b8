// Reference attention, a query at a time.
#include "device/reference/kernels.h"
#include "device/reference/segments.h"

#include <math.h>

// One head of one token, which sees the rows of k and v from first_key up to end_key, but for those
// between its prefix and its segment.
typedef struct {
    int64_t token, head, first_key, end_key;
    int64_t col, key_col; // where its channels start in q, and in k and v
    Segment segment;
} Query;

static int64_t next_key(Query query, int64_t key) {
    return key + 1 == query.segment.prefix_end ? query.segment.first : key + 1;
}

static Query query_at(const AttentionArgs *args, int64_t sample, int64_t token, int64_t head) {
    int64_t group = args->q.cols / args->k.cols;
    Segment segment = segment_at(args->sample_starts, args->families, sample);
    return (Query){.token = token,
                   .segment = segment,
                   .head = head,
                   .first_key = segment.prefix_first,
                   .end_key = args->past + token + 1,
                   .col = head * args->head_size,
                   .key_col = head / group * args->head_size};
}

// Of the query's channels in `x` with those of a key's row in `keyed`.
static double dot(const AttentionArgs *args, Query query, Tensor x, Tensor keyed, int64_t key) {
    double sum = 0;
    for (int64_t j = 0; j < args->head_size; j++)
        sum += host_get(x, query.token, query.col + j) * host_get(keyed, key, query.key_col + j);
    return sum;
}

// Sets weights[key] for the keys seen, and returns the logarithm of the denominator.
static double softmax(const AttentionArgs *args, Query query, double *weights) {
    double largest = -INFINITY;
    for (int64_t key = query.first_key; key < query.end_key; key = next_key(query, key)) {
        weights[key] = args->scale * dot(args, query, args->q, args->k, key);
        largest = fmax(largest, weights[key]);
    }
    double sum = 0;
    for (int64_t key = query.first_key; key < query.end_key; key = next_key(query, key))
        sum += exp(weights[key] - largest);
    for (int64_t key = query.first_key; key < query.end_key; key = next_key(query, key))
        weights[key] = exp(weights[key] - largest) / sum;
    return largest + log(sum);
}

// Sets the query's channels in `out` to a weighted sum of the rows of `keyed`.
static void mix(const AttentionArgs *args, Query query, Tensor out, const double *weights,
                Tensor keyed) {
    for (int64_t j = 0; j < args->head_size; j++) {
        double sum = 0;
        for (int64_t key = query.first_key; key < query.end_key; key = next_key(query, key))
            sum += weights[key] * host_get(keyed, key, query.key_col + j);
        host_set(out, query.token, query.col + j, sum);
    }
}

static int64_t forward_workspace(const void *state, const Op *op) {
    (void)state;
    return op->attention.k.rows * (int64_t)sizeof(double);
}

static void forward(const KernelContext *context, const Op *op) {
    const AttentionArgs *args = &op->attention;
    for (int64_t sample = 0; sample + 1 < tensor_count(args->sample_starts); sample++)
        for (int64_t token = host_index(args->sample_starts, sample);
             token < host_index(args->sample_starts, sample + 1); token++)
            for (int64_t head = 0; head < args->q.cols / args->head_size; head++) {
                double *weights = host_at(context->workspace, 0, 0);
                Query query = query_at(args, sample, token, head);
                host_set(args->log_sums, 0, head * args->q.rows + token,
                         softmax(args, query, weights));
                mix(args, query, args->out, weights, args->v);
            }
}

typedef struct {
    double *weights, *d_scores; // [tokens]
    double *d_k, *d_v;          // [tokens, k.cols]
} Sums;

static int64_t backward_workspace(const void *state, const Op *op) {
    (void)state;
    Tensor k = op->attention_backward.forward.k;
    return 2 * (k.rows + tensor_count(k)) * (int64_t)sizeof(double);
}

static void query_backward(const AttentionBackwardArgs *args, Query query, Sums sums) {
    const AttentionArgs *inputs = &args->forward;
    softmax(inputs, query, sums.weights);
    double expected = 0;
    for (int64_t key = query.first_key; key < query.end_key; key = next_key(query, key))
        expected += sums.weights[key] * dot(inputs, query, args->d_out, inputs->v, key);
    for (int64_t key = query.first_key; key < query.end_key; key = next_key(query, key)) {
        double d_weight = dot(inputs, query, args->d_out, inputs->v, key);
        sums.d_scores[key] = inputs->scale * sums.weights[key] * (d_weight - expected);
        for (int64_t j = 0; j < inputs->head_size; j++) {
            int64_t at = key * inputs->k.cols + query.key_col + j;
            sums.d_k[at] += sums.d_scores[key] * host_get(inputs->q, query.token, query.col + j);
            sums.d_v[at] += sums.weights[key] * host_get(args->d_out, query.token, query.col + j);
        }
    }
    mix(inputs, query, args->d_q, sums.d_scores, inputs->k);
}

static void backward(const KernelContext *context, const Op *op) {
    const AttentionBackwardArgs *args = &op->attention_backward;
    const AttentionArgs *inputs = &args->forward;
    Tensor k = inputs->k;
    if (tensor_count(k) == 0)
        return;
    double *memory = host_at(context->workspace, 0, 0);
    memset(memory, 0, backward_workspace(NULL, op));
    Sums sums = {memory, memory + k.rows, memory + 2 * k.rows,
                 memory + 2 * k.rows + tensor_count(k)};
    for (int64_t sample = 0; sample + 1 < tensor_count(inputs->sample_starts); sample++)
        for (int64_t token = host_index(inputs->sample_starts, sample);
             token < host_index(inputs->sample_starts, sample + 1); token++)
            for (int64_t head = 0; head < inputs->q.cols / inputs->head_size; head++)
                query_backward(args, query_at(inputs, sample, token, head), sums);
    for (int64_t row = 0; row < k.rows; row++)
        for (int64_t col = 0; col < k.cols; col++) {
            host_set(args->d_k, row, col, sums.d_k[row * k.cols + col]);
            host_set(args->d_v, row, col, sums.d_v[row * k.cols + col]);
        }
}

void reference_add_attention(Kernel *kernels) {
    kernels[OP_ATTENTION] = (Kernel){forward, forward_workspace};
    kernels[OP_ATTENTION_BACKWARD] = (Kernel){backward, backward_workspace};
}
