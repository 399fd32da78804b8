// The cosines and sines of rotary positions.
#include "model/model.h"

#include "base/alloc.h"

#include <math.h>

// Radians a position, rounded to f32 as transformers has it: at late positions the rounding shows.
static float frequency(const RotaryConfig *rotary, int64_t pair) {
    float plain = 1 / powf((float)rotary->theta, (float)(2 * pair) / (float)rotary->channels);
    if (rotary->scaling != ROTARY_LLAMA3)
        return plain / (float)rotary->factor;
    double turns = (double)rotary->original_positions * plain / (2 * M_PI);
    if (turns >= rotary->high_frequency_factor)
        return plain;
    if (turns <= rotary->low_frequency_factor)
        return plain / (float)rotary->factor;
    double kept = (turns - rotary->low_frequency_factor) /
                  (rotary->high_frequency_factor - rotary->low_frequency_factor);
    return (float)((1 - kept) * plain / rotary->factor + kept * plain);
}

bool rotary_upload(const Model *model, Stream *stream, Error *error) {
    Tensor table = model->rotary;
    int64_t pairs = table.cols / 2;
    float *values = alloc_zeroed(tensor_count(table), sizeof *values);
    for (int64_t pair = 0; pair < pairs; pair++) {
        float step = frequency(&model->config->rotary, pair);
        for (int64_t position = 0; position < table.rows; position++) {
            float angle = step * (float)position;
            values[position * table.cols + pair] = cosf(angle);
            values[position * table.cols + pairs + pair] = sinf(angle);
        }
    }
    op_upload(stream, (UploadArgs){table, values});
    bool ok = stream_wait(stream, error);
    free(values);
    return ok;
}
