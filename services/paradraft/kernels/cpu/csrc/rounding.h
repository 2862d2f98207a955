/* Rounds a row of inputs to 16-bit integers, for a matrix of 8-bit ones. */
#pragma once

#include "vector.h"

/* The largest magnitude with which no sum overflows. ../quantization.py allows for its steps. */
INLINE int largest_input(const Matrix *matrix) {
    return min(INT16_MAX, INT32_MAX / INT8_MAX / matrix->num_inputs);
}

INLINE Vector scaled_inputs(const Matrix *matrix, const float *input, int first) {
    int count = matrix->num_inputs - first;
    return load_some(input + first, count, 0) * load_some(matrix->input_scales + first, count, 0);
}

/* Returns the size of a step. It may write up to a vector of zeros past the row. */
KERNEL float round_row(const Matrix *matrix, const float *input, int16_t *rounded) {
    typedef int16_t Narrow __attribute__((vector_size(2 * LANES)));
    Vector largest = broadcast(0x1p-64f);
    for (int i = 0; i < matrix->num_inputs; i += LANES)
        largest = larger((Vector)((Bits)scaled_inputs(matrix, input, i) & 0x7fffffff), largest);
    float step = max_of_lanes(largest) / largest_input(matrix);
    for (int i = 0; i < matrix->num_inputs; i += LANES) {
        Vector shifted = scaled_inputs(matrix, input, i) / step + ROUNDER;
        Narrow nearest = __builtin_convertvector((Integers)shifted, Narrow);
        memcpy(rounded + i, &nearest, sizeof nearest);
    }
    return step;
}
