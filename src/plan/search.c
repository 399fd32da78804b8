#include "plan/search.h"

#include "model/layout.h"
#include "plan/links.h"

#include <inttypes.h>

// Beyond this a micro-batch only takes more memory, and a tensor group only waits.
enum { AMPLE_TOKENS = 1 << 16, MOST_TENSOR_NODES = 4, MOST_EXPERT_RANKS = 64 };

typedef struct {
    Planner *planner;
    SearchDepth depth;
    int64_t ranks, step_rows;
    Estimates found;
} Search;

static void add(Estimates *estimates, Estimate estimate) {
    estimates->items =
        alloc_grow(estimates->items, &estimates->capacity, estimates->count + 1, sizeof estimate);
    estimates->items[estimates->count++] = estimate;
}

static bool is_over(const Search *search) {
    return search->depth == SEARCH_ANY && search->found.count > 0;
}

// Memory grows with the micro-batch, so the first that doesn't fit is the last to look at.
static void try_batches(Search *search, Arrangement arrangement) {
    Planner *planner = search->planner;
    int64_t rows = search->step_rows / arrangement.layout.data;
    int64_t most =
        size_min(size_max(AMPLE_TOKENS * arrangement.layout.tensor / planner->workload.cap,
                          planner->given.micro_batch),
                 rows);
    double fastest = 0;
    for (int64_t batch = 1, last = 0; batch <= most && !is_over(search); batch++) {
        bool is_new = 2 * batch >= 3 * last || batch == planner->given.micro_batch ||
                      (batch & (batch - 1)) == 0;
        if (rows % batch != 0 || !is_new || rows / batch > 1 << 20)
            continue;
        arrangement.micro_batch = last = batch;
        arrangement.accumulation = rows / batch;
        Estimate estimate = planner_estimate(planner, arrangement);
        if (!estimate.fits)
            return;
        add(&search->found, estimate);
        if (search->depth != SEARCH_ALL && fastest > 0 && estimate.step_seconds > fastest &&
            batch >= planner->given.micro_batch)
            return;
        fastest = fastest == 0 || estimate.step_seconds < fastest ? estimate.step_seconds : fastest;
    }
}

static void try_layout(Search *search, Layout layout) {
    Planner *planner = search->planner;
    if (!layout_is_possible(&layout, (int)search->ranks, &planner->source.config) ||
        search->step_rows % layout.data != 0)
        return;
    int given_zero = planner->given.layout.zero_stage;
    // In firn, ZeRO 1 sends what ZeRO 0 does, and takes less memory.
    for (layout.zero_stage = 3; layout.zero_stage >= 0; layout.zero_stage--) {
        if (layout.data == 1 ? layout.zero_stage != given_zero
                             : layout.zero_stage == 0 && !planner->stack && given_zero != 0)
            continue;
        if (planner->stack && !torch_allows(planner, layout))
            continue;
        int64_t before = search->found.count;
        try_batches(search, (Arrangement){layout, .recomputes = true, .bf16 = planner->given.bf16});
        if (search->found.count == before)
            continue;
        try_batches(search, (Arrangement){layout, .bf16 = planner->given.bf16});
    }
}

static int compare_times(const void *a, const void *b) {
    const Estimate *first = a;
    const Estimate *second = b;
    if (first->step_seconds != second->step_seconds)
        return first->step_seconds < second->step_seconds ? -1 : 1;
    return (first->memory_bytes > second->memory_bytes) -
           (first->memory_bytes < second->memory_bytes);
}

static void sort(Estimates *estimates) {
    if (estimates->count > 1)
        qsort(estimates->items, (size_t)estimates->count, sizeof(Estimate), compare_times);
}

Estimates search_arrangements(Planner *planner, int64_t ranks, SearchDepth depth) {
    const ModelConfig *config = &planner->source.config;
    Search search = {planner, depth, ranks / planner->context, arrangement_rows(planner->given)};
    int64_t most_tensor = size_min(config->heads, MOST_TENSOR_NODES * planner->site.ranks_per_node);
    int64_t most_expert = size_min(size_max(config->experts.count, 1), MOST_EXPERT_RANKS);
    for (int tensor = 1; tensor <= most_tensor; tensor++)
        for (int pipeline = 1; search.ranks % tensor == 0 && pipeline <= config->layers; pipeline++)
            for (int expert = 1; search.ranks / tensor % pipeline == 0 && expert <= most_expert &&
                                 !is_over(&search);
                 expert++)
                try_layout(&search, (Layout){0, tensor, pipeline, expert});
    sort(&search.found);
    return search.found;
}

Estimates search_best(Planner *planner, const Estimates *found, int most) {
    Estimates best = {0};
    for (int64_t i = 0; i < found->count && best.count < most; i++) {
        Arrangement arrangement = found->items[i].arrangement;
        bool is_new = true;
        for (int64_t j = 0; j < best.count; j++)
            is_new &=
                memcmp(&best.items[j].arrangement.layout, &arrangement.layout, sizeof(Layout)) != 0;
        Estimate estimate = is_new ? planner_verify(planner, arrangement, NULL) : (Estimate){0};
        if (estimate.fits)
            add(&best, estimate);
    }
    sort(&best);
    return best;
}

char *search_explain(const Planner *planner, const Estimate *estimate) {
    Arrangement arrangement = estimate->arrangement;
    Layout layout = arrangement.layout;
    double waiting = estimate->time.communication / estimate->step_seconds;
    Party tensor = {1, layout.tensor, arrangement_ranks(arrangement)};
    Text why = {0};
    text_append_string(&why, arrangement.recomputes ? "recomputes to save memory"
                                                    : "has room to keep all activations");
    if (layout.tensor > 1)
        text_append_string(&why, links_cross_nodes(&planner->site, tensor)
                                     ? "; tensor parallelism leaves the node, which is slow"
                                     : "; tensor parallelism stays inside a node");
    if (layout.pipeline > 1)
        text_printf(&why, "; %" PRId64 " micro-batches leave the pipeline %.0f%% idle",
                    arrangement.accumulation,
                    100 * estimate->time.pipeline_idle / estimate->step_seconds);
    if (layout.data > 1 && layout.zero_stage >= 2 && arrangement.accumulation > 1)
        text_printf(&why, "; sends %s in each micro-batch",
                    layout.zero_stage == 3 ? "weights and gradients" : "gradients");
    if (waiting >= 0.005)
        text_printf(&why, "; waits %.0f%% for messages", 100 * waiting);
    return why.bytes;
}
