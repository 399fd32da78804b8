// The feed-forward layer, plain or gated.
#include "model/layer.h"

#include "base/alloc.h"

typedef struct {
    Layer layer;
    Linear input, output;
    Activation function;
} Mlp;

typedef struct {
    Tensor projected; // its activation is cheaper to redo than to keep
    Tensor input_narrowed, output_narrowed;
} State;

ActivateArgs mlp_activation(Activation function, Tensor projected, Tensor out) {
    int64_t width = out.cols;
    return (ActivateArgs){function, out, tensor_cols(projected, 0, width),
                          projected.cols > width ? tensor_cols(projected, width, width)
                                                 : (Tensor){0}};
}

static void forward(const Layer *layer, const Pass *pass, Tensor x, Tensor y, void *memory) {
    const Mlp *self = (const Mlp *)layer;
    State *state = memory;
    state->projected = pass_keep(pass, self->input.outputs);
    state->input_narrowed = linear_forward(&self->input, pass, x, state->projected);
    Tensor activated = pass_scratch(pass, self->output.inputs);
    op_activate(pass->stream, mlp_activation(self->function, state->projected, activated));
    state->output_narrowed = linear_forward(&self->output, pass, activated, y);
}

static void backward(const Layer *layer, const Pass *pass, Tensor x, Tensor d_y, Tensor d_x,
                     const void *memory) {
    const Mlp *self = (const Mlp *)layer;
    const State *state = memory;
    ActivateArgs args =
        mlp_activation(self->function, state->projected, pass_scratch(pass, self->output.inputs));
    Tensor d_activated = pass_scratch(pass, self->output.inputs);
    if (linear_needs_input(&self->output))
        op_activate(pass->stream, args);
    linear_backward(&self->output, pass, args.out, state->output_narrowed, d_y, d_activated, false);
    // In place, so that `projected` turns into its own gradient.
    op_activate_backward(pass->stream, (ActivateBackwardArgs){self->function, args.x, args.factor,
                                                              d_activated, args.x, args.factor});
    linear_backward(&self->input, pass, x, state->input_narrowed, state->projected, d_x, false);
}

Layer *mlp_declare(Builder *builder, LinearSpec input, LinearSpec output) {
    Mlp *self = alloc_zeroed(1, sizeof *self);
    self->layer = (Layer){sizeof(State), forward, backward};
    self->function = builder->config->gelu ? ACTIVATION_GELU_TANH : ACTIVATION_SILU;
    output.input_cut = builder_cut(builder, output.inputs, 1);
    for (int i = 0; i < MOST_PARTS && input.parts[i].name; i++)
        input.parts[i].cut = output.input_cut;
    linear_declare(&self->input, builder, input);
    linear_declare(&self->output, builder, output);
    return &self->layer;
}
