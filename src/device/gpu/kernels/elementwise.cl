// Kernels in which a thread has one quad of the result.

KERNEL add(TENSOR(out), TENSOR(x), TENSOR(addend)) {
    View OPEN(out), OPEN(x), OPEN(addend);
    TAKE_QUAD(out);
    store(out, row, col, quad_sum(load(x, row, col), load(addend, row, col)));
}

KERNEL gather_rows(TENSOR(out), TENSOR(table), TENSOR(indices), i64 accumulate, i64 first_index) {
    View OPEN(out), OPEN(table), OPEN(indices);
    TAKE_QUAD(out);
    Quad sum = quad_of(0);
    for (i64 i = 0; i < indices.cols; i++) {
        i64 index = indices_of(indices)[row * indices.cols + i] - first_index;
        if (index >= 0)
            sum = quad_sum(sum, load(table, index, col));
    }
    update(out, row, col, sum, accumulate);
}

// Each index's first row follows the chain of its others, so sums need no atomics; see chain_rows.
KERNEL scatter_rows(TENSOR(table), TENSOR(x), TENSOR(indices), TENSOR(chains), i64 skipped,
                    i64 first_index) {
    View OPEN(table), OPEN(x), OPEN(indices), OPEN(chains);
    TAKE_QUAD(x);
    i64 index = indices_of(indices)[row];
    if (index == skipped || index < first_index || indices_of(chains)[2 * row])
        return;
    Quad sum = load(table, index - first_index, col);
    for (; row < x.rows; row = indices_of(chains)[2 * row + 1])
        sum = quad_sum(sum, load(x, row, col));
    store(table, index - first_index, col, sum);
}

// Row i of `sums` takes every sums.rows-th row of x from i on. Long sums go through two of these.
KERNEL sum_rows(TENSOR(sums), TENSOR(x), i64 accumulate) {
    View OPEN(sums), OPEN(x);
    TAKE_QUAD(sums);
    Quad sum = quad_of(0);
    for (i64 i = row; i < x.rows; i += sums.rows)
        sum = quad_sum(sum, load(x, i, col));
    update(sums, row, col, sum, accumulate);
}

// Partial sums, as in sum_rows, of a norm's d_weight and d_bias. `measures` comes from
// norm_forward.
KERNEL norm_gradients(TENSOR(weight_sums), TENSOR(bias_sums), TENSOR(x), TENSOR(d_out),
                      TENSOR(measures)) {
    View OPEN(weight_sums), OPEN(bias_sums), OPEN(x), OPEN(d_out), OPEN(measures);
    TAKE_QUAD(weight_sums);
    i64 width = weight_sums.cols;
    i64 runs = x.cols / width;
    Quad d_weight = quad_of(0);
    Quad d_bias = quad_of(0);
    for (i64 run = row; run < measures.rows; run += weight_sums.rows) {
        Quad value = load(view_cols(x, run % runs * width, width), run / runs, col);
        Quad gradient = load(view_cols(d_out, run % runs * width, width), run / runs, col);
        float mean = get(measures, run, 0);
        float factor = get(measures, run, 1);
        EACH(i, 4)
            d_weight.at[i] += gradient.at[i] * (value.at[i] - mean) * factor;
        d_bias = quad_sum(d_bias, gradient);
    }
    store(weight_sums, row, col, d_weight);
    store(bias_sums, row, col, d_bias);
}

// A thread has a quad of a head's first half, and the one that it pairs with.
KERNEL rotate_heads(TENSOR(x), TENSOR(table), TENSOR(positions), i64 head_size, float direction) {
    View OPEN(x), OPEN(table), OPEN(positions);
    i64 heads = x.cols / head_size;
    View pairs = view_cols(table, 0, table.cols / 2);
    pairs.rows = x.rows * heads;
    TAKE_QUAD(pairs);
    i64 position = indices_of(positions)[row / heads];
    View first = view_cols(x, row % heads * head_size, pairs.cols);
    View second = view_cols(first, pairs.cols, pairs.cols);
    Quad cosine = load(view_cols(table, 0, pairs.cols), position, col);
    Quad sine =
        quad_scaled(load(view_cols(table, pairs.cols, pairs.cols), position, col), direction);
    Quad a = load(first, row / heads, col);
    Quad b = load(second, row / heads, col);
    EACH(i, 4) {
        float turned = a.at[i] * cosine.at[i] - b.at[i] * sine.at[i];
        b.at[i] = b.at[i] * cosine.at[i] + a.at[i] * sine.at[i];
        a.at[i] = turned;
    }
    store(first, row / heads, col, a);
    store(second, row / heads, col, b);
}

enum { SILU, GELU_TANH, SIGMOID }; // as Activation

typedef struct {
    float value, slope;
} Activated;

// GELU's (1 + tanh(u)) / 2 is the sigmoid of 2u.
FUNCTION Activated activated(i64 function, float x) {
    float linear = function == GELU_TANH ? 1.59576912f : 1;
    float cubic = function == GELU_TANH ? linear * 0.044715f : 0;
    float gate = sigmoid(x * (linear + cubic * x * x));
    float slope = gate * (1 - gate) * (linear + 3 * cubic * x * x);
    Activated result = {function == SIGMOID ? gate : x * gate,
                        function == SIGMOID ? slope : gate + x * slope};
    return result;
}

KERNEL activate(TENSOR(out), TENSOR(x), TENSOR(factor), i64 function) {
    View OPEN(out), OPEN(x), OPEN(factor);
    TAKE_QUAD(x);
    Quad value = load(x, row, col);
    Quad result = factor.type ? load(factor, row, col) : quad_of(1);
    EACH(i, 4)
        result.at[i] *= activated(function, value.at[i]).value;
    store(out, row, col, result);
}

KERNEL activate_backward(TENSOR(x), TENSOR(factor), TENSOR(d_out), TENSOR(d_x), TENSOR(d_factor),
                         i64 function) {
    View OPEN(x), OPEN(factor), OPEN(d_out), OPEN(d_x), OPEN(d_factor);
    TAKE_QUAD(x);
    Quad value = load(x, row, col);
    Quad of_x = factor.type ? load(factor, row, col) : quad_of(1);
    Quad of_factor = load(d_out, row, col);
    EACH(i, 4) {
        Activated result = activated(function, value.at[i]);
        of_x.at[i] *= of_factor.at[i] * result.slope;
        of_factor.at[i] *= result.value;
    }
    store(d_x, row, col, of_x);
    if (factor.type)
        store(d_factor, row, col, of_factor);
}

// As in base/random.h and reference/dropout.h.
FUNCTION u64 random_bits(u64 key, u64 index) {
    u64 bits = (key ^ key >> 29) * 0xD1342543DE82EF95UL + (index + 1) * 0x9E3779B97F4A7C15UL;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9UL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBUL;
    return bits ^ bits >> 31;
}

FUNCTION u32 dropout_bits(u64 row_key, u32 col) {
    u32 bits = (col + (u32)row_key) * 0x9E3779B1U;
    bits = (bits ^ bits >> 15 ^ (u32)(row_key >> 32)) * 0x85EBCA6BU;
    return (bits ^ bits >> 13) * 0x9E3779B1U;
}

KERNEL dropout(TENSOR(out), TENSOR(x), TENSOR(sample_keys), TENSOR(positions), i64 key,
               i64 threshold, float gain, i64 accumulate, i64 first_col) {
    View OPEN(out), OPEN(x), OPEN(sample_keys), OPEN(positions);
    TAKE_QUAD(x);
    u64 row_key = random_bits(random_bits((u64)key, (u32)indices_of(sample_keys)[row]),
                              (u32)indices_of(positions)[row]);
    Quad value = load(x, row, col);
    EACH(i, 4)
        value.at[i] *= dropout_bits(row_key, (u32)(first_col + col + i)) >= threshold ? gain : 0;
    update(out, row, col, value, accumulate);
}

KERNEL scale_rows(TENSOR(out), TENSOR(x), TENSOR(factors)) {
    View OPEN(out), OPEN(x), OPEN(factors);
    TAKE_QUAD(x);
    store(out, row, col, quad_scaled(load(x, row, col), get(factors, row, 0)));
}

// Without families the positions say all, and the batch counts as one segment.
FUNCTION Segment segment_around(View starts, View families, i64 token, i64 tokens) {
    if (families.type)
        return segment_at(starts, families, segment_of(starts, token));
    Segment all = {0, 0, (int)tokens, 0, 0, 1, (int)tokens};
    return all;
}

FUNCTION i64 segment_earlier(Segment segment, i64 token, i64 distance) {
    return token - distance -
           (token - distance < segment.first ? segment.first - segment.prefix_end : 0);
}

KERNEL convolve(TENSOR(out), TENSOR(x), TENSOR(taps), TENSOR(positions), TENSOR(starts),
                TENSOR(families), i64 transposed) {
    View OPEN(out), OPEN(x), OPEN(taps), OPEN(positions), OPEN(starts), OPEN(families);
    TAKE_QUAD(out);
    Segment segment = segment_around(starts, families, row, out.rows);
    Quad sum = quad_of(0);
    for (i64 distance = 0; distance < taps.cols; distance++) {
        i64 later = transposed ? row + distance : row;
        Quad value = quad_of(0);
        if (later < segment.end && distance <= indices_of(positions)[later])
            value = load(
                x, transposed ? later : x.rows - out.rows + segment_earlier(segment, row, distance),
                col);
        for (int heir = segment.index + 1; later >= segment.end && heir < segment.heirs_end_index;
             heir++) {
            i64 token = indices_of(starts)[heir] + later - segment.end;
            if (token < indices_of(starts)[heir + 1])
                value = quad_sum(value, load(x, token, col));
        }
        EACH(i, 4)
            sum.at[i] +=
                value.at[i] * get(taps, least(col + i, out.cols - 1), taps.cols - 1 - distance);
    }
    store(out, row, col, sum);
}

// Partial sums, as in sum_rows; a row of `sums` is laid out like the taps. GROUP_Y is the distance.
KERNEL convolve_taps(TENSOR(sums), TENSOR(x), TENSOR(d_out), TENSOR(positions), TENSOR(starts),
                     TENSOR(families)) {
    View OPEN(sums), OPEN(x), OPEN(d_out), OPEN(positions), OPEN(starts), OPEN(families);
    i64 taps = sums.cols / x.cols;
    View parts = view_cols(sums, 0, x.cols);
    TAKE_QUAD(parts);
    Quad sum = quad_of(0);
    for (i64 token = row; token < x.rows; token += sums.rows) {
        if (GROUP_Y > indices_of(positions)[token])
            continue;
        Quad value = load(
            x, segment_earlier(segment_around(starts, families, token, x.rows), token, GROUP_Y),
            col);
        Quad gradient = load(d_out, token, col);
        EACH(i, 4)
            sum.at[i] += value.at[i] * gradient.at[i];
    }
    EACH(i, 4) {
        if (col + i < x.cols)
            set(sums, row, (col + i) * taps + taps - 1 - GROUP_Y, sum.at[i]);
    }
}

KERNEL delta_gates(TENSOR(gates), TENSOR(a), TENSOR(b), TENSOR(log_rates), TENSOR(biases)) {
    View OPEN(gates), OPEN(a), OPEN(b), OPEN(log_rates), OPEN(biases);
    TAKE_QUAD(a);
    Quad decay = quad_sum(load(a, row, col), load(biases, 0, col));
    Quad log_rate = load(log_rates, 0, col);
    Quad strength = load(b, row, col);
    EACH(i, 4) {
        decay.at[i] =
            -exp(log_rate.at[i]) * (decay.at[i] > 30 ? decay.at[i] : log1p(exp(decay.at[i])));
        strength.at[i] = sigmoid(strength.at[i]);
    }
    store(view_cols(gates, 0, a.cols), row, col, decay);
    store(view_cols(gates, a.cols, a.cols), row, col, strength);
}

// `terms` gets each token's share of d_log_rates, then of d_biases.
KERNEL delta_gates_backward(TENSOR(gates), TENSOR(a), TENSOR(log_rates), TENSOR(biases),
                            TENSOR(d_gates), TENSOR(d_a), TENSOR(d_b), TENSOR(terms)) {
    View OPEN(gates), OPEN(a), OPEN(log_rates), OPEN(biases), OPEN(d_gates), OPEN(d_a), OPEN(d_b),
        OPEN(terms);
    TAKE_QUAD(a);
    Quad of_a = quad_sum(load(a, row, col), load(biases, 0, col));
    Quad log_rate = load(log_rates, 0, col);
    Quad of_rate = load(view_cols(gates, 0, a.cols), row, col);
    Quad strength = load(view_cols(gates, a.cols, a.cols), row, col);
    Quad d_decay = load(view_cols(d_gates, 0, a.cols), row, col);
    Quad of_b = load(view_cols(d_gates, a.cols, a.cols), row, col);
    EACH(i, 4) {
        of_a.at[i] = -exp(log_rate.at[i]) * d_decay.at[i] * sigmoid(of_a.at[i]);
        of_b.at[i] *= strength.at[i] * (1 - strength.at[i]);
        of_rate.at[i] *= d_decay.at[i];
    }
    store(d_a, row, col, of_a);
    store(d_b, row, col, of_b);
    store(view_cols(terms, 0, a.cols), row, col, of_rate);
    store(view_cols(terms, a.cols, a.cols), row, col, of_a);
}

KERNEL adamw(TENSOR(weights), TENSOR(gradients), TENSOR(means), TENSOR(variances), TENSOR(rounded),
             float gradient_scale, float mean_rate, float variance_kept, float variance_rate,
             float weight_kept, float step_size, float correction, float epsilon) {
    View OPEN(weights), OPEN(gradients), OPEN(means), OPEN(variances), OPEN(rounded);
    TAKE_QUAD(weights);
    Quad weight = load(weights, row, col);
    Quad gradient = quad_scaled(load(gradients, row, col), gradient_scale);
    Quad mean = load(means, row, col);
    Quad variance = load(variances, row, col);
    EACH(i, 4) {
        mean.at[i] += mean_rate * (gradient.at[i] - mean.at[i]);
        variance.at[i] =
            variance_kept * variance.at[i] + variance_rate * gradient.at[i] * gradient.at[i];
        weight.at[i] = weight_kept * weight.at[i] -
                       step_size * mean.at[i] / (correction * sqrt(variance.at[i]) + epsilon);
    }
    store(weights, row, col, weight);
    store(means, row, col, mean);
    store(variances, row, col, variance);
    store(gradients, row, col, quad_of(0));
    store(rounded, row, col, weight);
}

// As in base/nf4.c. `out` is one row.
KERNEL dequantise(TENSOR(out), TENSOR(blocks)) {
    const float levels[16] = {-1,
                              -0.696192801F,
                              -0.525073051F,
                              -0.394917488F,
                              -0.284441382F,
                              -0.18477343F,
                              -0.0910500363F,
                              0,
                              0.0795802996F,
                              0.160930201F,
                              0.246112302F,
                              0.337915242F,
                              0.440709829F,
                              0.562617004F,
                              0.722956836F,
                              1};
    View OPEN(out), OPEN(blocks);
    TAKE_QUAD(out);
    GLOBAL int *block = indices_of(blocks) + col / 64 * 9;
    u32 codes = (u32)block[col % 64 / 8] >> col % 8 * 4;
    Quad quad;
    EACH(i, 4)
        quad.at[i] = levels[codes >> 4 * i & 15] * float_from_bits((u32)block[8]);
    store(out, row, col, quad);
}
