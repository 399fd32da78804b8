#include "model/linear.h"

#include "base/alloc.h"
#include "base/random.h"

static Parameter weight_of(const Builder *builder, const LinearSpec *spec, const LinearPart *part) {
    Parameter weight =
        builder_matrix(builder, spec->transposed ? (Shape){2, {spec->inputs, part->outputs}}
                                                 : (Shape){2, {part->outputs, spec->inputs}});
    weight.four_bits = builder->four_bits && !spec->is_router;
    weight.blocks_follow_cols = spec->transposed;
    if (spec->deviation > 0)
        weight.start.scale = (float)spec->deviation;
    weight.placement = spec->input_cut.count > 0 ? (Placement){spec->input_cut, !spec->transposed}
                                                 : (Placement){part->cut, spec->transposed};
    return weight;
}

// Where the ranks' results are summed, only the first adds the bias.
static Parameter bias_of(const Builder *builder, const LinearSpec *spec, const LinearPart *part) {
    bool is_summed = spec->input_cut.count > 0;
    return (Parameter){
        .shape = {1, {part->outputs}},
        .type = TYPE_F32,
        .elsewhere = is_summed && !group_is_first(builder->store->grid->tensor),
        .placement = {is_summed ? cut_create((Group){.size = 1}, 1, part->outputs) : part->cut,
                      .cuts_cols = true}};
}

static Parameter *declare_parts(Builder *builder, const LinearSpec *spec, bool bias) {
    Parameter *first = NULL;
    for (int i = 0; i < MOST_PARTS && spec->parts[i].name; i++) {
        Parameter part = (bias ? bias_of : weight_of)(builder, spec, &spec->parts[i]);
        part.joined = i > 0;
        char *name = alloc_format("%s.%s", spec->parts[i].name, bias ? "bias" : "weight");
        Parameter *added = builder_add(builder, name, part);
        first = first || added->elsewhere ? first : added;
        free(name);
    }
    return first;
}

static void add_adapter(Linear *linear, Builder *builder, const LinearSpec *spec, LinearPart part,
                        const char *target, int64_t first_output) {
    char *whole = alloc_format("%s%s", builder->scope, target);
    int64_t rank = adapter_rank(&builder->source->adapter, whole);
    int64_t outputs = cut_size(part.cut, part.outputs);
    Parameter *a = builder_add_adapter(
        builder, part.name, 'A',
        (Parameter){.shape = {2, {size_max(spec->experts, 1) * rank, spec->inputs}},
                    .routed = spec->experts > 0,
                    .joined = linear->adapter_count > 0,
                    .placement = {spec->input_cut, .cuts_cols = true, spec->experts}});
    linear->adapters[linear->adapter_count++] =
        (LinearAdapter){a,
                        NULL,
                        first_output,
                        outputs,
                        linear->ranks,
                        rank,
                        adapter_scale(&builder->source->adapter, whole),
                        random_key(0, a->name)};
    linear->ranks += rank;
    linear->adapted_outputs += outputs;
    free(whole);
}

// After all A matrices, which must follow each other.
static void complete_adapter(LinearAdapter *adapter, Builder *builder, const LinearSpec *spec,
                             LinearPart part) {
    adapter->b = builder_add_adapter(
        builder, part.name, 'B',
        (Parameter){.shape = {2, {part.outputs, adapter->rank * size_max(spec->experts, 1)}},
                    .routed = spec->experts > 0,
                    .placement = {part.cut, .experts = spec->experts, .interleaved = true}});
}

Linear linear_shell(const Builder *builder, LinearSpec spec) {
    Linear linear = {.inputs = cut_size(spec.input_cut, spec.inputs),
                     .experts = spec.experts > 0
                                    ? group_share(builder->store->grid->expert, spec.experts).count
                                    : 1,
                     .first_input = spec.input_cut.slices[0].span.first,
                     .transposed = spec.transposed};
    for (int i = 0; i < MOST_PARTS; i++)
        linear.outputs += cut_size(spec.parts[i].cut, spec.parts[i].outputs);
    return linear;
}

void linear_adapt(Linear *linear, Builder *builder, LinearSpec spec, const char *module) {
    LinearPart part = spec.parts[0];
    part.name = module;
    add_adapter(linear, builder, &spec, part, spec.parts[0].name, 0);
    complete_adapter(linear->adapters, builder, &spec, part);
}

void linear_declare(Linear *linear, Builder *builder, LinearSpec spec) {
    *linear = linear_shell(builder, spec);
    linear->dropout = spec.is_router ? 0 : (float)builder->source->adapter.dropout;
    linear->weight = declare_parts(builder, &spec, false);
    linear->bias = spec.bias ? declare_parts(builder, &spec, true) : NULL;
    LinearPart adapted[MOST_PARTS] = {0};
    int64_t first_output = 0;
    for (int i = 0; i < MOST_PARTS && spec.parts[i].name; i++) {
        char *target = alloc_format(spec.is_router ? "%s.weight" : "%s", spec.parts[i].name);
        adapted[linear->adapter_count] = spec.parts[i];
        if (builder_adapts(builder, target, spec.is_router))
            add_adapter(linear, builder, &spec, spec.parts[i], target, first_output);
        first_output += cut_size(spec.parts[i].cut, spec.parts[i].outputs);
        free(target);
    }
    for (int i = 0; i < linear->adapter_count; i++)
        complete_adapter(&linear->adapters[i], builder, &spec, adapted[i]);
}

static void multiply(const Pass *pass, MatmulArgs args) {
    args.group_starts = pass->group_starts;
    op_matmul(pass->stream, args);
}

// From the first part's matrix to that of all parts and experts.
static Tensor all_weights(const Linear *linear, Tensor first) {
    first.rows = linear->transposed ? linear->inputs : linear->experts * linear->outputs;
    return first;
}

// With the weights as args.b. Packed ones are unpacked for the moment.
static void multiply_by_weights(const Linear *linear, const Pass *pass, MatmulArgs args) {
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    args.b = all_weights(linear, parameter_value(linear->weight));
    if (args.b.type == TYPE_I32) {
        Tensor blocks = args.b;
        args.b = device_take(pass->device, MEMORY_SCRATCH, pass->type, blocks.rows, linear->inputs);
        op_dequantise(pass->stream, (DequantiseArgs){args.b, blocks});
    }
    multiply(pass, args);
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

static Tensor all_biases(const Linear *linear, Tensor first) {
    if (tensor_exists(first))
        first.cols = first.stride = linear->outputs;
    return first;
}

// Without dropout all A matrices are one product. With it, each has its own mask, as in PEFT.
static bool drops(const Linear *linear, const Pass *pass) {
    return pass->drops && linear->dropout > 0;
}

static int count_products(const Linear *linear, const Pass *pass) {
    return drops(linear, pass) ? linear->adapter_count : 1;
}

static Tensor ranks_of(Tensor narrowed, const LinearAdapter *adapter) {
    return tensor_cols(narrowed, adapter->first_rank, adapter->rank);
}

static Tensor product_ranks(const Linear *linear, const Pass *pass, Tensor narrowed, int product) {
    return drops(linear, pass) ? ranks_of(narrowed, &linear->adapters[product]) : narrowed;
}

static Tensor as_a(const Linear *linear, Tensor first, Tensor ranks) {
    first.rows = linear->experts * ranks.cols;
    return first;
}

static void drop(const Linear *linear, const Pass *pass, int product, Tensor out, Tensor x,
                 bool accumulate) {
    op_dropout(pass->stream,
               (DropoutArgs){out, x, pass->sample_keys, pass->positions,
                             random_bits(pass->dropout_key, linear->adapters[product].key),
                             linear->dropout, accumulate, linear->first_input});
}

static Tensor part_of(Tensor y, const LinearAdapter *adapter) {
    return tensor_cols(y, adapter->first_output, adapter->outputs);
}

static Tensor narrow(const Linear *linear, const Pass *pass, Tensor x) {
    Tensor narrowed = pass_keep(pass, linear->ranks);
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor input = drops(linear, pass) ? pass_scratch(pass, linear->inputs) : x;
    for (int i = 0; i < count_products(linear, pass); i++) {
        Tensor ranks = product_ranks(linear, pass, narrowed, i);
        if (drops(linear, pass))
            drop(linear, pass, i, input, x, false);
        multiply(pass, (MatmulArgs){ranks, input,
                                    as_a(linear, parameter_value(linear->adapters[i].a), ranks),
                                    .b_transposed = true, .scale = 1});
    }
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
    return narrowed;
}

Tensor linear_forward(const Linear *linear, const Pass *pass, Tensor x, Tensor y) {
    Tensor narrowed = linear->adapter_count > 0 ? narrow(linear, pass, x) : (Tensor){0};
    if (!tensor_exists(y))
        return narrowed;
    MatmulArgs args = {y,
                       x,
                       .bias = all_biases(linear, parameter_value(linear->bias)),
                       .b_transposed = !linear->transposed,
                       .scale = 1,
                       .term_count = linear->adapter_count};
    for (int i = 0; i < linear->adapter_count; i++) {
        const LinearAdapter *adapter = &linear->adapters[i];
        args.terms[i] = (MatmulTerm){ranks_of(narrowed, adapter), parameter_value(adapter->b), true,
                                     adapter->scale, adapter->first_output};
    }
    multiply_by_weights(linear, pass, args);
    return narrowed;
}

bool linear_needs_input(const Linear *linear) {
    return linear->weight->trains || linear->adapter_count > 0;
}

// gradient += scale * a^T b
static void add_outer(const Pass *pass, Tensor gradient, Tensor a, Tensor b, float scale) {
    multiply(pass, (MatmulArgs){gradient, a, b, .a_transposed = true, .accumulate = true,
                                .scale = scale});
}

// Returns the gradient of `narrowed`.
static Tensor widening_backward(const Linear *linear, const Pass *pass, Tensor narrowed,
                                Tensor d_y) {
    Tensor d_narrowed = pass_scratch(pass, narrowed.cols);
    for (int i = 0; i < linear->adapter_count; i++) {
        const LinearAdapter *adapter = &linear->adapters[i];
        add_outer(pass, parameter_gradient(adapter->b), part_of(d_y, adapter),
                  ranks_of(narrowed, adapter), adapter->scale);
        multiply(pass, (MatmulArgs){ranks_of(d_narrowed, adapter), part_of(d_y, adapter),
                                    parameter_value(adapter->b), .scale = adapter->scale});
    }
    return d_narrowed;
}

// Adds the adapters' share of d_x to its product, or with dropout to d_x itself.
static void narrowing_backward(const Linear *linear, const Pass *pass, Tensor x, Tensor d_narrowed,
                               MatmulArgs *d_x) {
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    bool dropped = drops(linear, pass);
    Tensor spare = dropped ? pass_scratch(pass, linear->inputs) : (Tensor){0};
    for (int i = 0; i < count_products(linear, pass); i++) {
        const Parameter *a = linear->adapters[i].a;
        Tensor d_ranks = product_ranks(linear, pass, d_narrowed, i);
        Tensor value = as_a(linear, parameter_value(a), d_ranks);
        if (dropped)
            drop(linear, pass, i, spare, x, false);
        add_outer(pass, as_a(linear, parameter_gradient(a), d_ranks), d_ranks, dropped ? spare : x,
                  1);
        if (!dropped) {
            d_x->terms[d_x->term_count++] = (MatmulTerm){d_ranks, value, .scale = 1};
        } else if (tensor_exists(d_x->c)) {
            multiply(pass, (MatmulArgs){spare, d_ranks, value, .scale = 1});
            drop(linear, pass, i, d_x->c, spare, d_x->accumulate);
            d_x->accumulate = true;
        }
    }
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}

void linear_backward(const Linear *linear, const Pass *pass, Tensor x, Tensor narrowed, Tensor d_y,
                     Tensor d_x, bool accumulate) {
    if (linear->weight->trains)
        add_outer(pass, all_weights(linear, parameter_gradient(linear->weight)),
                  linear->transposed ? x : d_y, linear->transposed ? d_y : x, 1);
    if (linear->bias && linear->bias->trains)
        op_sum_rows(pass->stream,
                    (SumRowsArgs){all_biases(linear, parameter_gradient(linear->bias)), d_y});
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    MatmulArgs args = {d_x, d_y, .b_transposed = linear->transposed, accumulate, .scale = 1};
    if (linear->adapter_count > 0)
        narrowing_backward(linear, pass, x, widening_backward(linear, pass, narrowed, d_y), &args);
    if (tensor_exists(d_x))
        multiply_by_weights(linear, pass, args);
    device_rewind(pass->device, MEMORY_SCRATCH, mark);
}
