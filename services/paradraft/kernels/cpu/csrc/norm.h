/* RMSNorm. */
#pragma once

#include "vector.h"

#define NORM_ROWS_PER_TASK 16

INLINE void normalize(const float *input, const float *gain, float *output, int width,
                      float epsilon) {
    Vector squares = broadcast(0.f);
    for (int i = 0; i < width; i += LANES) {
        Vector x = load_some(input + i, width - i, 0);
        squares = multiply_add(x, x, squares);
    }
    float scale = 1 / sqrtf(sum_of_lanes(squares) / width + epsilon);
    for (int i = 0; i < width; i++) output[i] = input[i] * scale * gain[i];
}

typedef struct {
    const float *input, *gain;
    float *output;
    int num_rows, width;
    float epsilon;
} Norm;

KERNEL void normalize_rows(const void *job, int task, int thread) {
    const Norm *norm = job;
    size_t end_row = min((task + 1) * NORM_ROWS_PER_TASK, norm->num_rows);
    for (size_t row = task * NORM_ROWS_PER_TASK; row < end_row; row++)
        normalize(norm->input + row * norm->width, norm->gain, norm->output + row * norm->width,
                  norm->width, norm->epsilon);
}

KERNEL void rms_norm(Pool *pool, const float *input, const float *gain, float *output,
                     int num_rows, int width, float epsilon) {
    Norm norm = {input, gain, output, num_rows, width, epsilon};
    parallel_for(pool, divide_up(num_rows, NORM_ROWS_PER_TASK), normalize_rows, &norm);
}
