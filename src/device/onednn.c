#include "device/onednn.h"

#include "base/alloc.h"

#include <dnnl_debug.h>

// A model needs a few dozen at a time, and new ones with each token count.
enum { KEPT_PRODUCTS = 64, A = 0, B, C, BIAS, OPERANDS };

typedef struct {
    int64_t type; // dnnl_data_type_undef for an absent operand
    dnnl_dims_t sizes, strides;
} Layout;

typedef struct {
    Layout layouts[OPERANDS];
    int64_t accumulate, threads;
} Key;

typedef struct {
    Key key;
    dnnl_primitive_t primitive; // NULL where oneDNN has only its slow reference code
    dnnl_memory_t memories[OPERANDS];
    int64_t used_at;
} Product;

struct Onednn {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    Product products[KEPT_PRODUCTS];
    int64_t uses;
    OnednnBinder *bind;
    void *context;
};

#if DNNL_VERSION_MAJOR >= 3
typedef dnnl_memory_desc_t Description;

static dnnl_status_t describe(Description *description, const Layout *layout) {
    return dnnl_memory_desc_create_with_strides(description, 2, layout->sizes,
                                                (dnnl_data_type_t)layout->type, layout->strides);
}

static void description_free(Description description) {
    dnnl_memory_desc_destroy(description);
}

static dnnl_status_t choose(dnnl_primitive_desc_t *choice, Description operands[OPERANDS],
                            dnnl_primitive_attr_t attributes, dnnl_engine_t engine) {
    return dnnl_matmul_primitive_desc_create(choice, engine, operands[A], operands[B],
                                             operands[BIAS], operands[C], attributes);
}

static dnnl_status_t append_sum(dnnl_post_ops_t steps) {
    return dnnl_post_ops_append_sum(steps, 1, 0, dnnl_data_type_undef);
}
#else
typedef dnnl_memory_desc_t *Description;

static dnnl_status_t describe(Description *description, const Layout *layout) {
    *description = alloc_zeroed(1, sizeof **description);
    return dnnl_memory_desc_init_by_strides(*description, 2, layout->sizes,
                                            (dnnl_data_type_t)layout->type, layout->strides);
}

static void description_free(Description description) {
    free(description);
}

static dnnl_status_t choose(dnnl_primitive_desc_t *choice, Description operands[OPERANDS],
                            dnnl_primitive_attr_t attributes, dnnl_engine_t engine) {
    dnnl_matmul_desc_t product;
    dnnl_status_t status =
        dnnl_matmul_desc_init(&product, operands[A], operands[B], operands[BIAS], operands[C]);
    return status ? status : dnnl_primitive_desc_create(choice, &product, attributes, engine, NULL);
}

static dnnl_status_t append_sum(dnnl_post_ops_t steps) {
    return dnnl_post_ops_append_sum(steps, 1);
}
#endif

static void product_free(Product *product) {
    dnnl_primitive_destroy(product->primitive);
    for (int i = 0; i < OPERANDS; i++)
        dnnl_memory_destroy(product->memories[i]);
    *product = (Product){0};
}

static dnnl_status_t create_attributes(dnnl_primitive_attr_t *attributes, bool accumulate) {
    dnnl_post_ops_t steps = NULL;
    dnnl_status_t status = dnnl_primitive_attr_create(attributes);
    if (status || !accumulate)
        return status;
    status = dnnl_post_ops_create(&steps);
    if (!status)
        status = append_sum(steps);
    if (!status)
        status = dnnl_primitive_attr_set_post_ops(*attributes, steps);
    dnnl_post_ops_destroy(steps);
    return status;
}

static dnnl_status_t product_create(Product *product, dnnl_engine_t engine) {
    Description operands[OPERANDS] = {0};
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_primitive_desc_t choice = NULL;
    dnnl_status_t status = create_attributes(&attributes, product->key.accumulate);
    for (int i = 0; i < OPERANDS && !status; i++) {
        if (product->key.layouts[i].type == dnnl_data_type_undef)
            continue;
        status = describe(&operands[i], &product->key.layouts[i]);
        if (!status)
            status = dnnl_memory_create(&product->memories[i], operands[i], engine, NULL);
    }
    if (!status)
        status = choose(&choice, operands, attributes, engine);
    const char *name = "";
    if (!status)
        status = dnnl_primitive_desc_query(choice, dnnl_query_impl_info_str, 0, &name);
    if (!status && strncmp(name, "ref", strlen("ref")) != 0)
        status = dnnl_primitive_create(&product->primitive, choice);
    dnnl_primitive_desc_destroy(choice);
    dnnl_primitive_attr_destroy(attributes);
    for (int i = 0; i < OPERANDS; i++)
        description_free(operands[i]);
    return status == dnnl_unimplemented ? dnnl_success : status;
}

static dnnl_status_t find_product(Onednn *onednn, const Key *key, Product **found) {
    Product *oldest = onednn->products;
    for (int i = 0; i < KEPT_PRODUCTS; i++) {
        *found = &onednn->products[i];
        if (memcmp(&(*found)->key, key, sizeof *key) == 0)
            return dnnl_success;
        if ((*found)->used_at < oldest->used_at)
            oldest = *found;
    }
    product_free(oldest);
    oldest->key = *key;
    *found = oldest;
    dnnl_status_t status = product_create(oldest, onednn->engine);
    if (status)
        product_free(oldest);
    return status;
}

static Layout layout_of(Tensor tensor, bool transposed) {
    if (!tensor_exists(tensor))
        return (Layout){0};
    int64_t type = tensor.type == TYPE_BF16 ? dnnl_bf16 : dnnl_f32;
    return transposed ? (Layout){type, {tensor.cols, tensor.rows}, {1, tensor.stride}}
                      : (Layout){type, {tensor.rows, tensor.cols}, {tensor.stride, 1}};
}

static dnnl_status_t execute(Onednn *onednn, Product *product, const MatmulArgs *args) {
    static const int roles[OPERANDS] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                        DNNL_ARG_BIAS};
    const Tensor tensors[OPERANDS] = {args->a, args->b, args->c, args->bias};
    dnnl_exec_arg_t arguments[OPERANDS];
    int count = tensor_exists(args->bias) ? OPERANDS : BIAS;
    dnnl_status_t status = dnnl_success;
    for (int i = 0; i < count && !status; i++) {
        arguments[i] = (dnnl_exec_arg_t){roles[i], product->memories[i]};
        status = onednn->bind(onednn->context, product->memories[i], tensors[i]);
    }
    if (!status)
        status = dnnl_primitive_execute(product->primitive, onednn->stream, count, arguments);
    dnnl_engine_kind_t kind = dnnl_cpu;
    dnnl_engine_get_kind(onednn->engine, &kind);
    return status || kind != dnnl_cpu ? status : dnnl_stream_wait(onednn->stream);
}

bool onednn_multiply(Onednn *onednn, const MatmulArgs *args, int threads, Error *error) {
    Key key = {{layout_of(args->a, args->a_transposed), layout_of(args->b, args->b_transposed),
                layout_of(args->c, false), layout_of(args->bias, false)},
               args->accumulate,
               threads};

    Product *product = NULL;
    dnnl_status_t status = find_product(onednn, &key, &product);
    product->used_at = ++onednn->uses;
    if (!status && !product->primitive)
        return false;
    if (!status)
        status = execute(onednn, product, args);
    if (status == dnnl_unimplemented)
        return false;
    if (status)
        error_set(error, ERROR_RUNTIME, "oneDNN failed on a %lld x %lld product: %s",
                  (long long)args->c.rows, (long long)args->c.cols, dnnl_status2str(status));
    return true;
}

Onednn *onednn_create(dnnl_engine_t engine, dnnl_stream_t stream, OnednnBinder *bind,
                      void *context) {
    Onednn *onednn = alloc_zeroed(1, sizeof *onednn);
    *onednn = (Onednn){engine, stream, .bind = bind, .context = context};
    return onednn;
}

void onednn_free(Onednn *onednn) {
    if (!onednn)
        return;
    for (int i = 0; i < KEPT_PRODUCTS; i++)
        product_free(&onednn->products[i]);
    dnnl_stream_destroy(onednn->stream);
    dnnl_engine_destroy(onednn->engine);
    free(onednn);
}
