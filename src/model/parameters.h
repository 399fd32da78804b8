// The parameter store. Parameters lie in flat buckets, a few for each unit (the embedding, a block,
// the head), and layers reach them only while their unit is acquired.
#pragma once

#include "device/calls.h"
#include "formats/safetensors.h"

// A frozen parameter has only a value. An f32 value is its own master.
typedef enum { COPY_VALUE, COPY_MASTER, COPY_GRADIENT, COPY_MEAN, COPY_VARIANCE, COPIES } Copy;

typedef struct {
    int unit;
    NumberType type; // of the value; all other copies are f32
    bool trains, decays;
    int64_t count;
    Tensor copies[COPIES]; // [1, count]
    int holders;
} Bucket;

typedef enum { START_CONSTANT, START_NORMAL, START_UNIFORM, START_LOG_OF_UNIFORM } Distribution;

// The values of a parameter that no file holds.
typedef struct {
    Distribution distribution;
    float scale;      // the constant, the deviation or the bound
    int64_t zero_row; // from 1; 0 for none
} Start;

typedef struct {
    char *name;  // as transformers or PEFT has it
    Shape shape; // as it is stored
    NumberType type;
    bool trains, decays, in_adapter;
    bool joined; // follows the parameter before it without a gap, so that one product takes both
    // If above 1, memory holds that many equal parts one after another, and a file holds their
    // elements in turn.
    int64_t interleaved;
    Start start;
    const char *kind; // for the table at the start
    Bucket *bucket;
    int64_t first;
} Parameter;

typedef struct {
    Parameter **parameters;
    int64_t count, capacity;
    Bucket **buckets;
    int64_t bucket_count, bucket_capacity;
} ParameterStore;

// Takes over the name, and sets the bucket and the place in it.
Parameter *store_add(ParameterStore *store, int unit, Parameter parameter);
// Takes all copies from the device, once every parameter is declared.
void store_lay_out(ParameterStore *store, Device *device);
void store_acquire(ParameterStore *store, int unit);
void store_release(ParameterStore *store, int unit);
// Of one kind, or of all with NULL.
int64_t store_count(const ParameterStore *store, const char *kind, bool trained_only);
void store_free(ParameterStore *store);

// For layers: a matrix whose columns are the last dimension. Absent for a NULL parameter, and for
// the gradient of a frozen one.
Tensor parameter_value(const Parameter *parameter);
Tensor parameter_gradient(const Parameter *parameter);
// For loading and saving: [1, count] elements from `first` on. A frozen master is the value.
Tensor parameter_range(const Parameter *parameter, Copy copy, int64_t first, int64_t count);
