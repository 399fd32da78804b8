// A model on a device. Its work is rehearsed on the dry device, in one precision and way of
// keeping activations after another, until one fits; only then is memory allocated.
#pragma once

#include "model/model.h"

typedef struct Engine Engine;

struct Engine {
    Device *device;
    Stream *stream;
    Model *model;
    Tape tape;
    bool recomputes;
    int64_t budget; // the bytes that tensors may take
};

typedef struct {
    bool trains;
    Switch bf16, recompute;
    int64_t positions; // of the longest sample
    // Takes the most memory and issues the largest operations that the caller ever will.
    void (*rehearse)(Engine *engine, void *context);
    void *context;
} EngineWork;

// Chooses a layout and checks the weight files, but allocates nothing. Refuses work that can't fit.
// The engine must be closed even if this fails.
bool engine_plan(Engine *engine, const ModelSource *source, const Settings *settings,
                 EngineWork work, Error *error);
// Prints the model, the kernels and the table of memory.
void engine_describe(const Engine *engine);
// Allocates the memory and loads the weights; see weights_load.
bool engine_start(Engine *engine, uint64_t seed, bool frozen_only, Error *error);
void engine_close(Engine *engine);
