/* Rows times a packed matrix, with the operation that follows fused in. */
#pragma once

#include "tile.h"

#define ROWS_PER_TASK 96 /* their inputs stay in the L2 cache from panel to panel */
#define PREFETCH_BYTES 3072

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
} Product;

/* Non-temporal prefetches are a measured gain on AMD. Other makers treat them differently. */
INLINE int likes_streaming(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

INLINE void finish_row(const Product *product, int row, int panel, const Vector sums[2]) {
    const Matrix *matrix = product->matrix;
    float *output = product->output + (size_t)row * matrix->num_outputs;
    Vector halves[2] = {sums[0], sums[1]};
    for (int half = 0; matrix->bias && half < 2; half++)
        halves[half] += load(matrix->bias + panel * PANEL_WIDTH + half * LANES);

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
    int index = product->first_panel + task % product->num_panels;
    int row = task / product->num_panels * ROWS_PER_TASK;
    int end_row = min(row + ROWS_PER_TASK, product->num_rows);

    Panel panel = {.depth = matrix->num_inputs, .is_bf16 = matrix->is_bf16};
    panel.stride = PANEL_WIDTH * (matrix->is_bf16 ? 2 : 4);
    panel.data = (const char *)matrix->panels + index * panel.stride * panel.depth;
    panel.upcoming = panel.data + PREFETCH_BYTES;
    panel.read_once = product->num_rows <= TILE_ROWS && likes_streaming();

    while (row < end_row) {
        int num_rows = next_tile_rows(end_row - row);
        Tile tile;
        clear(tile);
        accumulate(tile, product->input + (size_t)row * panel.depth, panel.depth, &panel, num_rows);
        for (int i = 0; i < num_rows; i++) finish_row(product, row + i, index, tile[i]);
        row += num_rows;
    }
}

/* Leaves the outputs before first_panel alone. */
KERNEL void multiply_from(Pool *pool, const Matrix *matrix, const float *input, float *output,
                          int num_rows, Finish finish, int first_panel) {
    int outputs_per_panel = finish == GATE ? LANES : PANEL_WIDTH;
    int num_panels = divide_up(matrix->num_outputs, outputs_per_panel) - first_panel;
    Product product = {matrix, input, output, num_rows, first_panel, num_panels, finish};
    parallel_for(pool, num_panels * divide_up(num_rows, ROWS_PER_TASK), multiply_panel, &product);
}

INLINE void multiply(Pool *pool, const Matrix *matrix, const float *input, float *output,
                     int num_rows, Finish finish) {
    multiply_from(pool, matrix, input, output, num_rows, finish, 0);
}

KERNEL void linear(Pool *pool, const Matrix *matrix, const float *input, float *output,
                   int num_rows) {
    multiply(pool, matrix, input, output, num_rows, OVERWRITE);
}
