// A mixture of experts with no dropped tokens, and optionally a shared expert behind a gate.
//
// The experts work on rows sorted by expert, a row for each assignment, so memory doesn't depend on
// the routing. An assignment's weight scales the activation, not the expert's wider output, which
// then needn't be kept.
#include "model/layer.h"

#include "base/alloc.h"

#include <stdalign.h>

typedef struct {
    Layer layer; // `inner` is the shared expert
    const ExpertsConfig *config;
    int64_t index;
    Linear router, input, output, shared_gate;
    Activation function;
} Experts;

typedef struct {
    RouteArgs route;
    Tensor projected, shared, gate; // the gate before its sigmoid
    Tensor router_narrowed, input_narrowed, output_narrowed, gate_narrowed;
    alignas(Tensor) char inner[];
} State;

static Tensor scratch_column(const Pass *pass, NumberType type) {
    return device_take(pass->device, MEMORY_SCRATCH, type, pass->shape.tokens, 1);
}

static void route(const Experts *self, const Pass *pass, Tensor x, State *state) {
    int64_t count = self->config->count;
    int64_t top = self->config->top;
    RouteArgs *args = &state->route;
    *args = (RouteArgs){pass_keep_as(pass, TYPE_F32, x.rows, count), pass->sample_starts,
                        self->config->normalises};
    args->chosen = pass_keep_as(pass, TYPE_I32, x.rows, top);
    args->places = pass_keep_as(pass, TYPE_I32, x.rows, top);
    args->sources = pass_keep_as(pass, TYPE_I32, x.rows * top, 1);
    args->weights = pass_keep_as(pass, TYPE_F32, x.rows * top, 1);
    args->group_starts = pass_keep_as(pass, TYPE_I32, count + 1, 1);
    args->shares = pass_keep_as(pass, TYPE_F32, pass->shape.samples, count);
    if (tensor_exists(pass->routing))
        args->statistics = tensor_rows(pass->routing, self->index, 1);
    state->router_narrowed = linear_forward(&self->router, pass, x, args->probabilities);
    op_route(pass->stream, *args);
}

static Pass over_assignments(const Pass *pass, const State *state) {
    Pass sorted = *pass;
    sorted.shape.tokens = state->route.sources.rows;
    sorted.group_starts = state->route.group_starts;
    return sorted;
}

static Tensor gate_share(const Pass *pass, const State *state) {
    Tensor share = scratch_column(pass, TYPE_F32);
    op_activate(pass->stream, (ActivateArgs){ACTIVATION_SIGMOID, share, state->gate});
    return share;
}

static void shared_forward(const Experts *self, const Pass *pass, Tensor x, Tensor y,
                           State *state) {
    state->shared = pass_keep(pass, x.cols);
    state->gate = pass_keep_as(pass, TYPE_F32, x.rows, 1);
    state->gate_narrowed = linear_forward(&self->shared_gate, pass, x, state->gate);
    self->layer.inner->forward(self->layer.inner, pass, x, state->shared, state->inner);
    if (tensor_exists(y))
        op_scale_rows(pass->stream, (ScaleRowsArgs){y, state->shared, gate_share(pass, state)});
}

static void forward(const Layer *layer, const Pass *pass, Tensor x, Tensor y, void *memory) {
    const Experts *self = (const Experts *)layer;
    State *state = memory;
    if (layer->inner)
        shared_forward(self, pass, x, y, state);
    route(self, pass, x, state);
    Pass sorted = over_assignments(pass, state);
    Tensor rows = pass_scratch(&sorted, x.cols); // the experts' inputs, then their outputs
    Tensor activated = pass_scratch(&sorted, self->output.inputs);
    state->projected = pass_keep(&sorted, self->input.outputs);
    op_gather_rows(pass->stream, (GatherRowsArgs){rows, x, state->route.sources});
    state->input_narrowed = linear_forward(&self->input, &sorted, rows, state->projected);
    op_activate(pass->stream, mlp_activation(self->function, state->projected, activated));
    op_scale_rows(pass->stream, (ScaleRowsArgs){activated, activated, state->route.weights});
    state->output_narrowed =
        linear_forward(&self->output, &sorted, activated, tensor_exists(y) ? rows : y);
    if (tensor_exists(y))
        op_gather_rows(pass->stream,
                       (GatherRowsArgs){y, rows, state->route.places, layer->inner != NULL});
}

static void shared_backward(const Experts *self, const Pass *pass, Tensor x, Tensor d_y, Tensor d_x,
                            const State *state) {
    Tensor d_share = scratch_column(pass, TYPE_F32);
    Tensor d_gate = scratch_column(pass, pass->type);
    op_dot_rows(pass->stream, (DotRowsArgs){d_share, d_y, state->shared});
    op_activate_backward(pass->stream, (ActivateBackwardArgs){ACTIVATION_SIGMOID, state->gate,
                                                              .d_out = d_share, .d_x = d_share});
    op_add(pass->stream, (AddArgs){d_gate, d_share});
    Tensor d_shared = state->shared;
    op_scale_rows(pass->stream, (ScaleRowsArgs){d_shared, d_y, gate_share(pass, state)});
    self->layer.inner->backward(self->layer.inner, pass, x, d_shared, d_x, state->inner);
    linear_backward(&self->shared_gate, pass, x, state->gate_narrowed, d_gate, d_x, true);
}

// Turns `projected` into its own gradient, and returns that of the assignments' weights.
static Tensor output_backward(const Experts *self, const Pass *sorted, const State *state,
                              Tensor d_rows) {
    Stream *stream = sorted->stream;
    ActivateArgs args =
        mlp_activation(self->function, state->projected, pass_scratch(sorted, self->output.inputs));
    Tensor weighed = pass_scratch(sorted, self->output.inputs);
    Tensor d_weighed = pass_scratch(sorted, self->output.inputs);
    Tensor d_weights = scratch_column(sorted, TYPE_F32);
    op_activate(stream, args);
    if (linear_needs_input(&self->output))
        op_scale_rows(stream, (ScaleRowsArgs){weighed, args.out, state->route.weights});
    linear_backward(&self->output, sorted, weighed, state->output_narrowed, d_rows, d_weighed,
                    false);
    op_dot_rows(stream, (DotRowsArgs){d_weights, d_weighed, args.out});
    op_scale_rows(stream, (ScaleRowsArgs){d_weighed, d_weighed, state->route.weights});
    op_activate_backward(stream, (ActivateBackwardArgs){self->function, args.x, args.factor,
                                                        d_weighed, args.x, args.factor});
    return d_weights;
}

static void backward(const Layer *layer, const Pass *pass, Tensor x, Tensor d_y, Tensor d_x,
                     const void *memory) {
    const Experts *self = (const Experts *)layer;
    const State *state = memory;
    if (layer->inner)
        shared_backward(self, pass, x, d_y, d_x, state);
    Pass sorted = over_assignments(pass, state);
    Tensor d_rows = pass_scratch(&sorted, x.cols);
    Tensor d_logits = pass_scratch(pass, self->config->count);
    Tensor rows = linear_needs_input(&self->input) ? pass_scratch(&sorted, x.cols) : (Tensor){0};
    op_gather_rows(pass->stream, (GatherRowsArgs){d_rows, d_y, state->route.sources});
    Tensor d_weights = output_backward(self, &sorted, state, d_rows);
    if (tensor_exists(rows))
        op_gather_rows(pass->stream, (GatherRowsArgs){rows, x, state->route.sources});
    linear_backward(&self->input, &sorted, rows, state->input_narrowed, state->projected, d_rows,
                    false);
    op_gather_rows(pass->stream,
                   (GatherRowsArgs){d_x, d_rows, state->route.places, layer->inner != NULL});
    op_route_backward(pass->stream,
                      (RouteBackwardArgs){state->route, d_weights, d_logits, pass->balance_weight});
    linear_backward(&self->router, pass, x, state->router_narrowed, d_logits, d_x, true);
}

// On disk the stack is one tensor, or a matrix for each expert and part. In memory both are the
// same.
static void declare_stack(Linear *linear, Builder *builder, const char *fused,
                          const char *const *parts, int part_count) {
    Parameter stack = {.shape = {3, {linear->experts, linear->outputs, linear->inputs}},
                       .type = builder->type,
                       .decays = true,
                       .start = {START_NORMAL, builder->config->initializer_range}};
    if (!builder_is_stored(builder, "mlp.experts.0.gate_proj.weight", false)) {
        linear->weight = builder_add(builder, fused, stack);
        return;
    }
    stack.shape = (Shape){2, {linear->outputs / part_count, linear->inputs}};
    for (int i = 0; i < linear->experts * part_count; i++) {
        char *name =
            alloc_format("mlp.experts.%d.%s.weight", i / part_count, parts[i % part_count]);
        stack.joined = i > 0;
        Parameter *added = builder_add(builder, name, stack);
        linear->weight = i == 0 ? added : linear->weight;
        free(name);
    }
}

static void declare_routed(Experts *self, Builder *builder) {
    static const char *const parts[] = {"gate_proj", "up_proj", "down_proj"};
    static const char input[] = "mlp.experts.gate_up_proj";
    static const char output[] = "mlp.experts.down_proj";
    int64_t hidden = builder->config->hidden;
    builder->kind = ROUTED_EXPERTS;
    self->input = (Linear){hidden, 2 * self->config->width, self->config->count};
    self->output = (Linear){self->config->width, hidden, self->config->count};
    declare_stack(&self->input, builder, input, parts, 2);
    declare_stack(&self->output, builder, output, parts + 2, 1);
    bool adapts_input = builder_adapts(builder, input, true);
    bool adapts_output = builder_adapts(builder, output, true);
    // PEFT wraps the module once for each parameter, so the first one's adapter lies deeper.
    if (adapts_input)
        linear_adapt(&self->input, builder,
                     adapts_output ? "mlp.experts.base_layer" : "mlp.experts", input);
    if (adapts_output)
        linear_adapt(&self->output, builder, "mlp.experts", output);
}

Layer *experts_declare(Builder *builder, int64_t index, Layer *shared_expert) {
    const ModelConfig *config = builder->config;
    Experts *self = alloc_zeroed(1, sizeof *self);
    *self = (Experts){{sizeof(State) + (shared_expert ? shared_expert->state_size : 0), forward,
                       backward, .inner = shared_expert},
                      &config->experts,
                      index,
                      .function = config->gelu ? ACTIVATION_GELU_TANH : ACTIVATION_SILU};
    builder->kind = SHARED_EXPERTS;
    if (shared_expert)
        linear_declare(&self->shared_gate, builder,
                       (LinearSpec){config->hidden, {{"mlp.shared_expert_gate", 1}}});
    builder->kind = "routers";
    linear_declare(
        &self->router, builder,
        (LinearSpec){config->hidden, {{"mlp.gate", config->experts.count}}, .is_router = true});
    declare_routed(self, builder);
    return &self->layer;
}
