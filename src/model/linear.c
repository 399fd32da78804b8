#include "model/linear.h"

#include "base/alloc.h"
#include "base/random.h"

static Parameter *declare_parts(Builder *builder, const LinearSpec *spec, bool bias) {
    Parameter *first = NULL;
    double deviation = spec->deviation > 0 ? spec->deviation : builder->config->initializer_range;
    for (int i = 0; i < MOST_PARTS && spec->parts[i].name; i++) {
        int64_t outputs = spec->parts[i].outputs;
        Parameter part = {.shape = {1, {outputs}}, .type = TYPE_F32};
        if (!bias)
            part = (Parameter){.shape = spec->transposed ? (Shape){2, {spec->inputs, outputs}}
                                                         : (Shape){2, {outputs, spec->inputs}},
                               .type = builder->type,
                               .decays = true,
                               .start = {START_NORMAL, (float)deviation}};
        part.joined = i > 0;
        char *name = alloc_format("%s.%s", spec->parts[i].name, bias ? "bias" : "weight");
        Parameter *added = builder_add(builder, name, part);
        first = first ? first : added;
        free(name);
    }
    return first;
}

static void add_adapter(Linear *linear, Builder *builder, LinearPart part, int64_t first_output,
                        const char *target) {
    char *whole = alloc_format("%s%s", builder->scope, target);
    int64_t rank = adapter_rank(&builder->source->adapter, whole);
    Parameter *a =
        builder_add_adapter(builder, part.name, 'A',
                            (Parameter){.shape = {2, {linear->experts * rank, linear->inputs}},
                                        .joined = linear->adapter_count > 0});
    linear->adapters[linear->adapter_count++] =
        (LinearAdapter){a,
                        NULL,
                        first_output,
                        part.outputs,
                        linear->ranks,
                        rank,
                        adapter_scale(&builder->source->adapter, whole),
                        random_key(0, a->name)};
    linear->ranks += rank;
    linear->adapted_outputs += part.outputs;
    free(whole);
}

// After all A matrices, which must follow each other.
static void complete_adapter(const Linear *linear, Builder *builder, LinearAdapter *adapter,
                             const char *module) {
    adapter->b = builder_add_adapter(
        builder, module, 'B',
        (Parameter){.shape = {2, {adapter->outputs, adapter->rank * linear->experts}},
                    .interleaved = linear->experts});
}

void linear_adapt(Linear *linear, Builder *builder, const char *module, const char *target) {
    add_adapter(linear, builder, (LinearPart){module, linear->outputs}, 0, target);
    complete_adapter(linear, builder, linear->adapters, module);
}

void linear_declare(Linear *linear, Builder *builder, LinearSpec spec) {
    *linear = (Linear){.inputs = spec.inputs,
                       .experts = 1,
                       .transposed = spec.transposed,
                       .dropout = spec.is_router ? 0 : (float)builder->source->adapter.dropout};
    linear->weight = declare_parts(builder, &spec, false);
    linear->bias = spec.bias ? declare_parts(builder, &spec, true) : NULL;
    const char *adapted[MOST_PARTS] = {0};
    for (int i = 0; i < MOST_PARTS && spec.parts[i].name; i++) {
        char *target = alloc_format(spec.is_router ? "%s.weight" : "%s", spec.parts[i].name);
        adapted[linear->adapter_count] = spec.parts[i].name;
        if (builder_adapts(builder, target, spec.is_router))
            add_adapter(linear, builder, spec.parts[i], linear->outputs, target);
        linear->outputs += spec.parts[i].outputs;
        free(target);
    }
    for (int i = 0; i < linear->adapter_count; i++)
        complete_adapter(linear, builder, &linear->adapters[i], adapted[i]);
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

static Tensor as_b(const LinearAdapter *adapter, Tensor stored) {
    return tensor_view(stored, 0, tensor_count(stored) / adapter->rank, adapter->rank);
}

static void drop(const Linear *linear, const Pass *pass, int product, Tensor out, Tensor x,
                 bool accumulate) {
    op_dropout(pass->stream,
               (DropoutArgs){out, x, pass->sample_keys, pass->positions,
                             random_bits(pass->dropout_key, linear->adapters[product].key),
                             linear->dropout, accumulate});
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
    bool adapted = linear->adapter_count > 0;
    Tensor narrowed = adapted ? narrow(linear, pass, x) : (Tensor){0};
    if (!tensor_exists(y))
        return narrowed;
    // The adapter goes first: added to a sum already rounded to bf16, a small one would be lost.
    if (adapted && linear->adapted_outputs < linear->outputs)
        op_zero(pass->stream, (ZeroArgs){y});
    for (int i = 0; i < linear->adapter_count; i++) {
        const LinearAdapter *adapter = &linear->adapters[i];
        multiply(pass, (MatmulArgs){part_of(y, adapter), ranks_of(narrowed, adapter),
                                    as_b(adapter, parameter_value(adapter->b)),
                                    .b_transposed = true, .scale = adapter->scale});
    }
    multiply(pass,
             (MatmulArgs){y, x, all_weights(linear, parameter_value(linear->weight)),
                          all_biases(linear, parameter_value(linear->bias)),
                          .b_transposed = !linear->transposed, .accumulate = adapted, .scale = 1});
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

static void adapters_backward(const Linear *linear, const Pass *pass, Tensor x, Tensor narrowed,
                              Tensor d_y, Tensor d_x, bool accumulate) {
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor d_narrowed = pass_scratch(pass, narrowed.cols);
    for (int i = 0; i < linear->adapter_count; i++) {
        const LinearAdapter *adapter = &linear->adapters[i];
        add_outer(pass, as_b(adapter, parameter_gradient(adapter->b)), part_of(d_y, adapter),
                  ranks_of(narrowed, adapter), adapter->scale);
        multiply(pass,
                 (MatmulArgs){ranks_of(d_narrowed, adapter), part_of(d_y, adapter),
                              as_b(adapter, parameter_value(adapter->b)), .scale = adapter->scale});
    }
    bool dropped = drops(linear, pass);
    Tensor spare = dropped ? pass_scratch(pass, linear->inputs) : (Tensor){0};
    for (int i = 0; i < count_products(linear, pass); i++) {
        const Parameter *a = linear->adapters[i].a;
        Tensor d_ranks = product_ranks(linear, pass, d_narrowed, i);
        if (dropped)
            drop(linear, pass, i, spare, x, false);
        add_outer(pass, as_a(linear, parameter_gradient(a), d_ranks), d_ranks, dropped ? spare : x,
                  1);
        multiply(pass, (MatmulArgs){dropped ? spare : d_x, d_ranks,
                                    as_a(linear, parameter_value(a), d_ranks),
                                    .accumulate = accumulate && !dropped, .scale = 1});
        if (dropped)
            drop(linear, pass, i, d_x, spare, accumulate || i > 0);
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
    if (linear->adapter_count > 0)
        adapters_backward(linear, pass, x, narrowed, d_y, d_x, accumulate);
    multiply(pass, (MatmulArgs){d_x, d_y, all_weights(linear, parameter_value(linear->weight)),
                                .b_transposed = linear->transposed,
                                .accumulate = accumulate || linear->adapter_count > 0, .scale = 1});
}
