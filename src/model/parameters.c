#include "model/parameters.h"

#include "base/alloc.h"

enum { ALIGNMENT = 32 }; // elements; the gaps stay zero in every copy

static Bucket *find_bucket(ParameterStore *store, Bucket wanted) {
    for (int64_t i = store->bucket_count - 1; i >= 0 && store->buckets[i]->unit == wanted.unit;
         i--) {
        Bucket *bucket = store->buckets[i];
        if (bucket->type == wanted.type && bucket->trains == wanted.trains &&
            bucket->decays == wanted.decays)
            return bucket;
    }
    store->buckets = alloc_grow(store->buckets, &store->bucket_capacity, store->bucket_count + 1,
                                sizeof(Bucket *));
    Bucket *bucket = store->buckets[store->bucket_count++] = alloc_zeroed(1, sizeof *bucket);
    *bucket = wanted;
    return bucket;
}

Parameter *store_add(ParameterStore *store, int unit, Parameter parameter) {
    Bucket *bucket = find_bucket(store, (Bucket){unit, parameter.type, parameter.trains,
                                                 parameter.trains && parameter.decays});
    INVARIANT(!parameter.joined || store->parameters[store->count - 1]->bucket == bucket);
    parameter.bucket = bucket;
    parameter.first = parameter.joined ? bucket->count : size_round_up(bucket->count, ALIGNMENT);
    bucket->count = parameter.first + shape_count(parameter.shape);
    store->parameters =
        alloc_grow(store->parameters, &store->capacity, store->count + 1, sizeof(Parameter *));
    Parameter *added = store->parameters[store->count++] = alloc_zeroed(1, sizeof *added);
    *added = parameter;
    return added;
}

void store_lay_out(ParameterStore *store, Device *device) {
    for (int64_t i = 0; i < store->bucket_count; i++) {
        Bucket *bucket = store->buckets[i];
        Tensor *copies = bucket->copies;
        copies[COPY_VALUE] = copies[COPY_MASTER] =
            device_take(device, MEMORY_WEIGHTS, bucket->type, 1, bucket->count);
        if (!bucket->trains)
            continue;
        if (bucket->type != TYPE_F32)
            copies[COPY_MASTER] =
                device_take(device, MEMORY_MASTER_WEIGHTS, TYPE_F32, 1, bucket->count);
        copies[COPY_GRADIENT] = device_take(device, MEMORY_GRADIENTS, TYPE_F32, 1, bucket->count);
        copies[COPY_MEAN] = device_take(device, MEMORY_OPTIMISER, TYPE_F32, 1, bucket->count);
        copies[COPY_VARIANCE] = device_take(device, MEMORY_OPTIMISER, TYPE_F32, 1, bucket->count);
    }
}

static void add_holders(ParameterStore *store, int unit, int change) {
    for (int64_t i = 0; i < store->bucket_count; i++)
        if (store->buckets[i]->unit == unit)
            store->buckets[i]->holders += change;
}

void store_acquire(ParameterStore *store, int unit) {
    add_holders(store, unit, 1);
}

void store_release(ParameterStore *store, int unit) {
    add_holders(store, unit, -1);
}

int64_t store_count(const ParameterStore *store, const char *kind, bool trained_only) {
    int64_t total = 0;
    for (int64_t i = 0; i < store->count; i++)
        if ((store->parameters[i]->trains || !trained_only) &&
            (!kind || strcmp(kind, store->parameters[i]->kind) == 0))
            total += shape_count(store->parameters[i]->shape);
    return total;
}

void store_free(ParameterStore *store) {
    for (int64_t i = 0; i < store->count; i++) {
        free(store->parameters[i]->name);
        free(store->parameters[i]);
    }
    for (int64_t i = 0; i < store->bucket_count; i++)
        free(store->buckets[i]);
    free(store->parameters);
    free(store->buckets);
    *store = (ParameterStore){0};
}

static Tensor held_matrix(const Parameter *parameter, Copy copy) {
    INVARIANT(parameter->bucket->holders > 0);
    int64_t cols = parameter->shape.sizes[parameter->shape.dimensions - 1];
    return tensor_view(parameter->bucket->copies[copy], parameter->first,
                       shape_count(parameter->shape) / cols, cols);
}

Tensor parameter_value(const Parameter *parameter) {
    return parameter ? held_matrix(parameter, COPY_VALUE) : (Tensor){0};
}

Tensor parameter_gradient(const Parameter *parameter) {
    return parameter && parameter->trains ? held_matrix(parameter, COPY_GRADIENT) : (Tensor){0};
}

Tensor parameter_range(const Parameter *parameter, Copy copy, int64_t first, int64_t count) {
    return tensor_view(parameter->bucket->copies[copy], parameter->first + first, 1, count);
}
