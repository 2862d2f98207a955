/* Draws the exact head's tokens while reading little more than its rough copy, half its size. */
#pragma once

#include "gumbel.h"

typedef struct {
    const Head *head;
    const float *input;
    float *estimates;
    const Draw *draws;
    int32_t *columns;
} Screening;

INLINE float scaled_length(const Matrix *matrix, const float *input) {
    Vector squares = broadcast(0.f);
    for (int i = 0; i < matrix->num_inputs; i += LANES)
        squares += scaled_inputs(matrix, input, i) * scaled_inputs(matrix, input, i);
    return sqrtf(sum_of_lanes(squares)) + 0x1p-50f; /* smaller inputs' squares may vanish */
}

/* The estimates that this leaves are all below the largest exact logit. */
INLINE int find_likeliest(const Logits *logits) {
    int favourite = argmax(logits->values, logits->width);
    float best = max_of_lanes(exact_logits(logits, favourite / LANES * LANES));
    for (int i = 0; i < logits->width; i += LANES)
        if (!all_lanes(ceilings(logits, i) < best))
            best = fmaxf(best, max_of_lanes(exact_logits(logits, i)));
    return argmax(logits->values, logits->width);
}

KERNEL void screen_row(const void *job, int row, int thread) {
    const Screening *screening = job;
    const Head *head = screening->head;
    int width = head->exact.num_outputs;
    const float *input = screening->input + (size_t)row * head->exact.num_inputs;
    char is_exact[divide_up(width, PANEL_WIDTH)];
    memset(is_exact, 0, sizeof is_exact);
    Logits logits = {screening->estimates + (size_t)row * width, width, head, input,
                     scaled_length(&head->rough, input), is_exact};
    Draw draw = screening->draws[row];
    int column = find_likeliest(&logits);
    if (draw.temperature > 0) column = race(&logits, NULL, draw, column, bits_of(draw.max_gap));
    screening->columns[row] = column;
}

KERNEL int draw(Pool *pool, const Head *head, const float *input, int num_rows, const Draw *draws,
                int32_t *columns) {
    float *estimates = allocate_floats((size_t)num_rows * head->rough.num_outputs);
    if (!estimates) return -1;
    linear(pool, &head->rough, input, estimates, num_rows);
    double began = now();
    parallel_for(pool, num_rows, screen_row, &(Screening){head, input, estimates, draws, columns});
    pool_seconds(pool)->sampling += now() - began;
    free(estimates);
    return 0;
}
