/* RMSNorm. */
#pragma once

#include "vector.h"

#define NORM_ROWS_PER_TASK 16

INLINE float sum_squares(const float *input, int width) {
    Vector squares = broadcast(0.f);
    for (int i = 0; i < width; i += LANES) {
        Vector x = load_some(input + i, width - i, 0);
        squares = multiply_add(x, x, squares);
    }
    return sum_of_lanes(squares);
}

INLINE float inverse_rms(const float *input, int width, float epsilon) {
    return 1 / sqrtf(sum_squares(input, width) / width + epsilon);
}

INLINE void rescale(const float *input, float factor, float *output, size_t count) {
    for (size_t i = 0; i < count; i++) output[i] = input[i] * factor;
}

INLINE void add_scaled(const float *input, float factor, float *output, size_t count) {
    for (size_t i = 0; i < count; i++) output[i] += input[i] * factor;
}

INLINE void normalize(const float *input, const float *gain, float *output, int width,
                      float epsilon) {
    float scale = inverse_rms(input, width, epsilon);
    for (int i = 0; i < width; i++) output[i] = input[i] * scale * gain[i];
}

typedef struct {
    const float *input, *gain;
    float *output;
    int num_rows, width;
    float epsilon;
    float *stream; /* to which the output is then added, unless it is NULL */
} Norm;

KERNEL void normalize_rows(const void *job, int task, int thread) {
    const Norm *norm = job;
    size_t end_row = min((task + 1) * NORM_ROWS_PER_TASK, norm->num_rows), width = norm->width;
    for (size_t at = task * NORM_ROWS_PER_TASK * width; at < end_row * width; at += width) {
        if (norm->gain) normalize(norm->input + at, norm->gain, norm->output + at, width, norm->epsilon);
        if (norm->stream) add_scaled(norm->output + at, 1, norm->stream + at, width);
    }
}

INLINE void run_norm(Pool *pool, Norm norm) {
    parallel_for(pool, divide_up(norm.num_rows, NORM_ROWS_PER_TASK), normalize_rows, &norm);
}

KERNEL void rms_norm(Pool *pool, const float *input, const float *gain, float *output,
                     int num_rows, int width, float epsilon) {
    run_norm(pool, (Norm){input, gain, output, num_rows, width, epsilon});
}
