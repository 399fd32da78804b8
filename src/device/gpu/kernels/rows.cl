// Kernels in which a team of threads reduces a row, or a run of its columns.

// A view's run `index`, counted over all rows, as a view of one row; or of none past the last run.
FUNCTION View run_of(View view, i64 index, i64 width) {
    i64 runs = greatest(view.cols / width, 1);
    bool exists = index / runs < view.rows;
    return view_rows(view_cols(view, index % runs * width, width), exists ? index / runs : 0,
                     exists);
}

FUNCTION Quad less_mean(View run, i64 col, float mean) {
    Quad quad = load(run, 0, col);
    EACH(i, 4)
        quad.at[i] = col + i < run.cols ? quad.at[i] - mean : 0;
    return quad;
}

typedef struct {
    float mean, factor;
} Measure;

FUNCTION Measure measure_run(View run, i64 team, bool centred, float epsilon, SHARED float *spare) {
    float sum = 0;
    EACH_QUAD(col, centred ? run.cols : 0, team)
        sum += quad_dot(load(run, 0, col), quad_of(1));
    Measure measure = {team_sum(sum, team, spare) / run.cols, 0};
    sum = 0;
    EACH_QUAD(col, run.cols, team) {
        Quad quad = less_mean(run, col, measure.mean);
        sum += quad_dot(quad, quad);
    }
    measure.factor = 1 / sqrt(team_sum(sum, team, spare) / run.cols + epsilon);
    return measure;
}

// Sets `out`, or each run's Measure in `measures`.
KERNEL norm_forward(TENSOR(x), TENSOR(weight), TENSOR(bias), TENSOR(out), TENSOR(measures),
                    float epsilon, float weight_offset, i64 centred, i64 team) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(x), OPEN(weight), OPEN(bias), OPEN(out), OPEN(measures);
    i64 index = TEAM_ROW(team);
    View run = run_of(x, index, weight.cols);
    View result = run_of(out, index, weight.cols);
    Measure measure = measure_run(run, team, centred, epsilon, spare);
    if (index < measures.rows && THREAD % team == 0) {
        set(measures, index, 0, measure.mean);
        set(measures, index, 1, measure.factor);
    }
    EACH_QUAD(col, result.rows ? run.cols : 0, team) {
        Quad value = less_mean(run, col, measure.mean);
        Quad gain = load(weight, 0, col);
        EACH(i, 4)
            value.at[i] *= measure.factor * (gain.at[i] + weight_offset);
        store(result, 0, col, quad_sum(value, load(bias, 0, col)));
    }
}

FUNCTION Quad gained(View d_out, View weight, i64 col, float weight_offset) {
    Quad gradient = load(d_out, 0, col);
    Quad gain = load(weight, 0, col);
    EACH(i, 4)
        gradient.at[i] *= gain.at[i] + weight_offset;
    return gradient;
}

KERNEL norm_backward(TENSOR(x), TENSOR(weight), TENSOR(d_out), TENSOR(d_x), float epsilon,
                     float weight_offset, i64 centred, i64 accumulate, i64 team) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(x), OPEN(weight), OPEN(d_out), OPEN(d_x);
    x = run_of(x, TEAM_ROW(team), weight.cols);
    d_out = run_of(d_out, TEAM_ROW(team), weight.cols);
    d_x = run_of(d_x, TEAM_ROW(team), weight.cols);
    Measure measure = measure_run(x, team, centred, epsilon, spare);
    float mean = 0;
    float along = 0;
    EACH_QUAD(col, x.cols, team) {
        Quad gradient = gained(d_out, weight, col, weight_offset);
        mean += centred ? quad_dot(gradient, quad_of(1)) : 0;
        along += quad_dot(gradient, less_mean(x, col, measure.mean));
    }
    mean = team_sum(mean, team, spare) / x.cols;
    along = team_sum(along, team, spare) * measure.factor * measure.factor / x.cols;
    EACH_QUAD(col, x.cols, team) {
        Quad gradient = gained(d_out, weight, col, weight_offset);
        Quad value = less_mean(x, col, measure.mean);
        EACH(i, 4)
            gradient.at[i] = (gradient.at[i] - mean - value.at[i] * along) * measure.factor;
        update(d_x, 0, col, gradient, accumulate);
    }
}

// `out` is one row, with an element for each run.
KERNEL dot_runs(TENSOR(out), TENSOR(a), TENSOR(b), i64 width, i64 team) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(out), OPEN(a), OPEN(b);
    a = run_of(a, TEAM_ROW(team), width);
    b = run_of(b, TEAM_ROW(team), width);
    float sum = 0;
    EACH_QUAD(col, width, team)
        sum += quad_dot(load(a, 0, col), load(b, 0, col));
    sum = team_sum(sum, team, spare);
    if (a.rows && THREAD % team == 0)
        set(out, 0, TEAM_ROW(team), sum);
}

// Each group sums its share of one long row, or of its squares, into its element of `sums`.
KERNEL sum_elements(TENSOR(sums), TENSOR(x), i64 squares, i64 accumulate) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(sums), OPEN(x);
    float sum = 0;
    for (i64 col = 4 * (GROUP_X * THREADS + THREAD); col < x.cols; col += 4 * THREADS * GROUPS_X) {
        Quad quad = load(x, 0, col);
        sum += quad_dot(quad, squares ? quad : quad_of(1));
    }
    sum = team_sum(sum, THREADS, spare);
    if (THREAD == 0)
        set(sums, 0, GROUP_X, accumulate ? sum + get(sums, 0, GROUP_X) : sum);
}

// For each index: whether an earlier one is equal, and the row of the next equal one.
KERNEL chain_rows(TENSOR(chains), TENSOR(indices), i64 team) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(chains), OPEN(indices);
    i64 row = TEAM_ROW(team);
    i64 count = row < chains.rows ? chains.rows : 0;
    int index = count ? indices_of(indices)[row] : 0;
    float has_earlier = 0;
    float distance = (float)(count - row); // exact for any micro-batch
    for (i64 other = THREAD % team; other < count; other += team) {
        bool is_equal = indices_of(indices)[other] == index;
        has_earlier = is_equal && other < row ? 1 : has_earlier;
        distance = is_equal && other > row ? fmin(distance, (float)(other - row)) : distance;
    }
    has_earlier = team_largest(has_earlier, team, spare);
    distance = -team_largest(-distance, team, spare);
    if (count && THREAD % team == 0) {
        indices_of(chains)[2 * row] = (int)has_earlier;
        indices_of(chains)[2 * row + 1] = (int)(row + (i64)distance);
    }
}

typedef struct {
    float largest, log_sum; // of the logits less the largest
    float target;
} Summary;

// `logits` is a row that the whole group shares.
FUNCTION Summary summarise_row(View logits, i64 target, float scale, SHARED float *spare) {
    float largest = LOWEST;
    float sum = 0;
    EACH_QUAD(col, logits.cols, THREADS) {
        Quad quad = quad_scaled(load(logits, 0, col), scale);
        float before = largest;
        EACH(i, 4)
            largest = col + i < logits.cols ? fmax(largest, quad.at[i]) : largest;
        sum *= exp(before - largest);
        EACH(i, 4)
            sum += col + i < logits.cols ? exp(quad.at[i] - largest) : 0;
    }
    Summary summary = {team_largest(largest, THREADS, spare), 0, 0};
    summary.log_sum = log(team_sum(sum * exp(largest - summary.largest), THREADS, spare));
    summary.target = target >= 0 && target < logits.cols ? get(logits, 0, target) * scale : 0;
    return summary;
}

KERNEL summarise_logits(TENSOR(summary), TENSOR(logits), TENSOR(targets), i64 first_class,
                        float scale) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(summary), OPEN(logits), OPEN(targets);
    Summary own = summarise_row(view_rows(logits, GROUP_X, 1),
                                indices_of(targets)[GROUP_X] - first_class, scale, spare);
    if (THREAD == 0) {
        set(summary, 0, 2 * GROUP_X, own.largest + own.log_sum);
        set(summary, 0, 2 * GROUP_X + 1, own.target);
    }
}

FUNCTION Summary join_summaries(View summaries, i64 row) {
    Summary all = {LOWEST, 0, 0};
    for (i64 part = 0; part < summaries.rows; part++)
        all.largest = fmax(all.largest, get(summaries, part, 2 * row));
    for (i64 part = 0; part < summaries.rows; part++) {
        all.log_sum += exp(get(summaries, part, 2 * row) - all.largest);
        all.target += get(summaries, part, 2 * row + 1);
    }
    all.log_sum = log(all.log_sum);
    return all;
}

KERNEL cross_entropy(TENSOR(logits), TENSOR(targets), TENSOR(weights), TENSOR(losses),
                     TENSOR(d_logits), TENSOR(summaries), i64 first_class) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(logits), OPEN(targets), OPEN(weights), OPEN(losses), OPEN(d_logits), OPEN(summaries);
    i64 row = GROUP_X;
    i64 target = indices_of(targets)[row] - first_class;
    View own = view_cols(view_rows(logits, row, 1), 0, summaries.type ? 0 : logits.cols);
    Summary all = summarise_row(own, target, 1, spare);
    if (summaries.type)
        all = join_summaries(summaries, row);
    if (THREAD == 0)
        set(losses, row, 0, all.largest - all.target + all.log_sum);
    EACH_QUAD(col, d_logits.cols, THREADS) {
        Quad quad = load(logits, row, col);
        EACH(i, 4)
            quad.at[i] = exp(quad.at[i] - all.largest - all.log_sum) - (col + i == target);
        store(d_logits, row, col, quad_scaled(quad, get(weights, row, 0)));
    }
}

KERNEL distill(TENSOR(logits), TENSOR(taught), TENSOR(targets), TENSOR(weights), TENSOR(losses),
               TENSOR(divergences), TENSOR(d_logits), TENSOR(plain), TENSOR(students),
               TENSOR(teachers), i64 first_class, float alpha, float temperature) {
    SHARED_ARRAY float spare[THREADS];
    View OPEN(logits), OPEN(taught), OPEN(targets), OPEN(weights), OPEN(losses), OPEN(divergences);
    View OPEN(d_logits), OPEN(plain), OPEN(students), OPEN(teachers);
    i64 row = GROUP_X;
    i64 target = indices_of(targets)[row] - first_class;
    Summary all = join_summaries(plain, row);
    Summary student_sum = join_summaries(students, row);
    Summary teacher_sum = join_summaries(teachers, row);
    float weight = d_logits.type != ABSENT ? get(weights, row, 0) : 0;
    float divergence = 0;
    EACH_QUAD(col, logits.cols, THREADS) {
        Quad own = load(logits, row, col);
        Quad other = load(taught, row, col);
        EACH(i, 4) {
            float student =
                own.at[i] * (1 / temperature) - student_sum.largest - student_sum.log_sum;
            float teacher =
                other.at[i] * (1 / temperature) - teacher_sum.largest - teacher_sum.log_sum;
            float error = exp(own.at[i] - all.largest - all.log_sum) - (col + i == target ? 1 : 0);
            divergence += col + i < logits.cols ? exp(teacher) * (teacher - student) : 0;
            own.at[i] = weight *
                        ((1 - alpha) * error + alpha * temperature * (exp(student) - exp(teacher)));
        }
        store(d_logits, row, col, own);
    }
    divergence = team_sum(divergence, THREADS, spare);
    if (THREAD == 0) {
        set(losses, row, 0, all.largest + all.log_sum - all.target);
        set(divergences, row, 0, get(divergences, row, 0) + divergence);
    }
}
