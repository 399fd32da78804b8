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

void linear_declare(Linear *linear, Builder *builder, LinearSpec spec) {
    const AdapterConfig *config = &builder->source->adapter;
    *linear = (Linear){.inputs = spec.inputs, .transposed = spec.transposed, .rank = config->rank};
    linear->weight = declare_parts(builder, &spec, false);
    linear->bias = spec.bias ? declare_parts(builder, &spec, true) : NULL;
    LinearPart adapted[MOST_PARTS];
    int count = 0;
    for (int i = 0; i < MOST_PARTS && spec.parts[i].name; i++) {
        if (builder_adapts(builder, spec.parts[i].name)) {
            Parameter *a = builder_add_adapter(builder, spec.parts[i].name, 'A', linear->rank,
                                               spec.inputs, count > 0);
            linear->adapters[count] = (LinearAdapter){
                .a = a, .first_output = linear->outputs, .key = random_key(0, a->name)};
            adapted[count++] = spec.parts[i];
        }
        linear->outputs += spec.parts[i].outputs;
    }
    for (int i = 0; i < count; i++) {
        linear->adapters[i].b = builder_add_adapter(builder, adapted[i].name, 'B',
                                                    adapted[i].outputs, linear->rank, false);
        linear->adapted_outputs += adapted[i].outputs;
        linear->scale = adapter_scale(config);
        linear->dropout = (float)config->dropout;
    }
    linear->adapter_count = count;
}

// From the first part's matrix to that of all parts.
static Tensor all_weights(const Linear *linear, Tensor first) {
    first.rows = linear->transposed ? linear->inputs : linear->outputs;
    return first;
}

static Tensor all_biases(const Linear *linear, Tensor first) {
    if (tensor_exists(first))
        first.cols = first.stride = linear->outputs;
    return first;
}

// Without dropout all A matrices are one product. With it, each has its own mask, as in PEFT.
typedef struct {
    int count;
    int64_t width;
    bool drops;
} Groups;

static Groups groups_of(const Linear *linear, const Pass *pass) {
    if (pass->drops && linear->dropout > 0)
        return (Groups){linear->adapter_count, linear->rank, true};
    return (Groups){1, linear->adapter_count * linear->rank, false};
}

static Tensor stacked(Tensor first, Groups groups) {
    first.rows = groups.width;
    return first;
}

static void drop(const Linear *linear, const Pass *pass, int group, Tensor out, Tensor x,
                 bool accumulate) {
    op_dropout(pass->stream,
               (DropoutArgs){out, x, pass->sample_keys, pass->positions,
                             random_bits(pass->dropout_key, linear->adapters[group].key),
                             linear->dropout, accumulate});
}

static Tensor part_of(Tensor y, const LinearAdapter *adapter) {
    return tensor_cols(y, adapter->first_output, adapter->b->shape.sizes[0]);
}

static Tensor narrow(const Linear *linear, const Pass *pass, Tensor x) {
    Groups groups = groups_of(linear, pass);
    Tensor narrowed = pass_keep(pass, linear->adapter_count * linear->rank);
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor input = groups.drops ? pass_scratch(pass, linear->inputs) : x;
    for (int i = 0; i < groups.count; i++) {
        if (groups.drops)
            drop(linear, pass, i, input, x, false);
        op_matmul(pass->stream,
                  (MatmulArgs){.c = tensor_cols(narrowed, i * groups.width, groups.width),
                               .a = input,
                               .b = stacked(parameter_value(linear->adapters[i].a), groups),
                               .b_transposed = true,
                               .scale = 1});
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
    for (int i = 0; i < linear->adapter_count; i++)
        op_matmul(pass->stream,
                  (MatmulArgs){.c = part_of(y, &linear->adapters[i]),
                               .a = tensor_cols(narrowed, i * linear->rank, linear->rank),
                               .b = parameter_value(linear->adapters[i].b),
                               .b_transposed = true,
                               .scale = linear->scale});
    op_matmul(pass->stream, (MatmulArgs){.c = y,
                                         .a = x,
                                         .b = all_weights(linear, parameter_value(linear->weight)),
                                         .bias = all_biases(linear, parameter_value(linear->bias)),
                                         .b_transposed = !linear->transposed,
                                         .accumulate = adapted,
                                         .scale = 1});
    return narrowed;
}

bool linear_needs_input(const Linear *linear) {
    return linear->weight->trains || linear->adapter_count > 0;
}

// gradient += scale * a^T b
static void add_outer(const Pass *pass, Tensor gradient, Tensor a, Tensor b, float scale) {
    op_matmul(pass->stream, (MatmulArgs){gradient, a, b, .a_transposed = true, .accumulate = true,
                                         .scale = scale});
}

static void adapters_backward(const Linear *linear, const Pass *pass, Tensor x, Tensor narrowed,
                              Tensor d_y, Tensor d_x, bool accumulate) {
    int64_t mark = device_mark(pass->device, MEMORY_SCRATCH);
    Tensor d_narrowed = pass_scratch(pass, narrowed.cols);
    for (int i = 0; i < linear->adapter_count; i++) {
        const LinearAdapter *adapter = &linear->adapters[i];
        add_outer(pass, parameter_gradient(adapter->b), part_of(d_y, adapter),
                  tensor_cols(narrowed, i * linear->rank, linear->rank), linear->scale);
        op_matmul(pass->stream,
                  (MatmulArgs){tensor_cols(d_narrowed, i * linear->rank, linear->rank),
                               part_of(d_y, adapter), parameter_value(adapter->b),
                               .scale = linear->scale});
    }
    Groups groups = groups_of(linear, pass);
    Tensor spare = groups.drops ? pass_scratch(pass, linear->inputs) : (Tensor){0};
    for (int i = 0; i < groups.count; i++) {
        const Parameter *a = linear->adapters[i].a;
        Tensor d_group = tensor_cols(d_narrowed, i * groups.width, groups.width);
        if (groups.drops)
            drop(linear, pass, i, spare, x, false);
        add_outer(pass, stacked(parameter_gradient(a), groups), d_group, groups.drops ? spare : x,
                  1);
        op_matmul(pass->stream,
                  (MatmulArgs){groups.drops ? spare : d_x, d_group,
                               stacked(parameter_value(a), groups),
                               .accumulate = accumulate && !groups.drops, .scale = 1});
        if (groups.drops)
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
    op_matmul(pass->stream,
              (MatmulArgs){d_x, d_y, all_weights(linear, parameter_value(linear->weight)),
                           .b_transposed = linear->transposed,
                           .accumulate = accumulate || linear->adapter_count > 0, .scale = 1});
}
