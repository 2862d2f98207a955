/* Rows times a packed matrix, with the operation that follows fused in. */
#pragma once

#include "panel.h"
#include "rounding.h"

#define ROWS_PER_TASK 96 /* their inputs stay in the L2 cache from panel to panel */

typedef enum {
    OVERWRITE,
    ADD_TO_OUTPUT,
    GATE, /* a panel is gate weights beside up weights, and gives silu(gate) * up */
} Finish;

typedef struct {
    const Matrix *matrix;
    const float *input;
    float *output;
    int num_rows, first_panel, num_panels;
    Finish finish;
    const float *steps; /* of each row, when the input has been rounded */
} Product;

INLINE void finish_row(const Product *product, int row, int panel, const Vector sums[2]) {
    const Matrix *matrix = product->matrix;
    float *output = product->output + (size_t)row * matrix->num_outputs;
    Vector halves[2] = {sums[0], sums[1]};
    for (int half = 0; half < 2; half++) {
        int place = panel * PANEL_WIDTH + half * LANES;
        if (product->steps)
            halves[half] *= load(matrix->output_scales + place) * product->steps[row];
        if (matrix->bias) halves[half] += load(matrix->bias + place);
    }

    if (product->finish == GATE) {
        int column = panel * LANES;
        store_some(output + column, silu(halves[0]) * halves[1], matrix->num_outputs - column);
        return;
    }
    for (int half = 0; half < 2; half++) {
        int column = panel * PANEL_WIDTH + half * LANES, count = matrix->num_outputs - column;
        if (product->finish == ADD_TO_OUTPUT) halves[half] += load_some(output + column, count, 0);
        store_some(output + column, halves[half], count);
    }
}

KERNEL void multiply_panel(const void *job, int task, int thread) {
    const Product *product = job;
    const Matrix *matrix = product->matrix;
    int panel = product->first_panel + task % product->num_panels;
    int row = task / product->num_panels * ROWS_PER_TASK;
    int end_row = min(row + ROWS_PER_TASK, product->num_rows);
    while (row < end_row) {
        int num_rows = next_tile_rows(end_row - row);
        Tile tile;
        sum_panel(tile, matrix, panel, product->input + (size_t)row * depth_of(matrix), num_rows);
        for (int i = 0; i < num_rows; i++) finish_row(product, row + i, panel, tile[i]);
        row += num_rows;
    }
}

INLINE void run_product(Pool *pool, const Product *product) {
    int num_tasks = product->num_panels * divide_up(product->num_rows, ROWS_PER_TASK);
    parallel_for(pool, num_tasks, multiply_panel, product);
}

/* Rounds as many rows at a time as the pool has room for. */
KERNEL void run_rounded(Pool *pool, const Product *whole) {
    const Matrix *matrix = whole->matrix;
    size_t width = 2 * depth_of(matrix), room = SCRATCH_BYTES / sizeof(int16_t) - LANES;
    int rows_at_once = min(ROWS_PER_TASK, room / width);
    int16_t *rounded = pool_scratch(pool);
    float steps[ROWS_PER_TASK];
    for (size_t first = 0; first < (size_t)whole->num_rows; first += rows_at_once) {
        Product part = *whole;
        part.input = (const float *)rounded;
        part.steps = steps;
        part.output += first * matrix->num_outputs;
        part.num_rows = min(rows_at_once, whole->num_rows - first);
        for (int i = 0; i < part.num_rows; i++) {
            const float *row = whole->input + (first + i) * matrix->num_inputs;
            steps[i] = round_row(matrix, row, rounded + i * width);
        }
        run_product(pool, &part);
    }
}

/* Leaves the outputs before first_panel alone. */
KERNEL void multiply_from(Pool *pool, const Matrix *matrix, const float *input, float *output,
                          int num_rows, Finish finish, int first_panel) {
    int outputs_per_panel = finish == GATE ? LANES : PANEL_WIDTH;
    int num_panels = divide_up(matrix->num_outputs, outputs_per_panel) - first_panel;
    Product product = {matrix, input, output, num_rows, first_panel, num_panels, finish};
    if (matrix->format == INT8) run_rounded(pool, &product);
    else run_product(pool, &product);
}

INLINE void multiply(Pool *pool, const Matrix *matrix, const float *input, float *output,
                     int num_rows, Finish finish) {
    multiply_from(pool, matrix, input, output, num_rows, finish, 0);
}

KERNEL void linear(Pool *pool, const Matrix *matrix, const float *input, float *output,
                   int num_rows) {
    double began = now();
    multiply(pool, matrix, input, output, num_rows, OVERWRITE);
    pool_seconds(pool)->linear += now() - began;
}
