/* Rows times a packed matrix, with the operation that follows fused in. */
#pragma once

#include "group_panel.h"
#include "panel.h"
#include "rounding.h"

#define ROWS_PER_TASK 96 /* their inputs stay in the L2 cache from panel to panel */
#define BLOCKED_ROWS 16  /* more, as in a prompt, are multiplied by a block of panels at a time */
#define BLOCK_PANELS 4

typedef enum {
    OVERWRITE,
    ADD_TO_OUTPUT,
    TIMES_SILU, /* of what the output held */
    TIMES_GELU,
} Finish;

typedef struct {
    const Matrix *matrix;
    const float *input;
    float *output;
    int output_stride, num_rows;
    Finish finish;
    int first_panel;     /* the outputs before it are left alone */
    const float *steps;  /* of each row, when the input has been rounded for INT8 */
    const Group *groups; /* the input, when it has been rounded for codes */
    int panels_per_task, tiles_per_task; /* of codes */
    int rows_per_task;                   /* of other weights */
} Product;

INLINE int count_panels(const Product *product) {
    return divide_up(product->matrix->num_outputs, PANEL_WIDTH) - product->first_panel;
}

INLINE void finish_row(const Product *product, size_t row, int panel, const Vector sums[2]) {
    const Matrix *matrix = product->matrix;
    for (int half = 0; half < 2; half++) {
        int column = panel * PANEL_WIDTH + half * LANES, count = matrix->num_outputs - column;
        float *output = product->output + row * product->output_stride + column;
        Vector sum = sums[half];
        if (product->steps) sum *= load(matrix->output_scales + column) * product->steps[row];
        if (matrix->bias) sum += load(matrix->bias + column);
        if (product->finish == ADD_TO_OUTPUT) sum += load_some(output, count, 0);
        if (product->finish == TIMES_SILU) sum *= silu(load_some(output, count, 0));
        if (product->finish == TIMES_GELU) sum *= gelu(load_some(output, count, 0));
        if (matrix->cap) sum = soft_cap(sum, matrix->cap);
        store_some(output, sum, count);
    }
}

KERNEL void multiply_panel(const void *job, int task, int thread) {
    const Product *product = job;
    const Matrix *matrix = product->matrix;
    int panel = product->first_panel + task % count_panels(product);
    int row = task / count_panels(product) * product->rows_per_task;
    int end_row = min(row + product->rows_per_task, product->num_rows);
    while (row < end_row) {
        int num_rows = next_tile_rows(end_row - row);
        Tile tile;
        sum_panel(tile, matrix, panel, product->input + (size_t)row * depth_of(matrix), num_rows);
        for (int i = 0; i < num_rows; i++) finish_row(product, row + i, panel, tile[i]);
        row += num_rows;
    }
}

/* A block of panels comes from memory once and stays in the L2 cache, and a tile of rows stays in
 * the L1 cache while it meets each of them. */
KERNEL void multiply_group_panels(const void *job, int task, int thread) {
    const Product *product = job;
    const Matrix *matrix = product->matrix;
    int num_blocks = divide_up(count_panels(product), product->panels_per_task);
    int first = task % num_blocks * product->panels_per_task, first_tile = task / num_blocks * product->tiles_per_task;
    int end = min(first + product->panels_per_task, count_panels(product));
    int end_tile = min(first_tile + product->tiles_per_task, count_tiles(matrix, product->num_rows));
    for (int index = first_tile; index < end_tile; index++) {
        int row = first_row_of(matrix, index, product->num_rows);
        int num_rows = first_row_of(matrix, index + 1, product->num_rows) - row;
        for (int panel = product->first_panel + first; panel < product->first_panel + end; panel++) {
            Tile tile;
            sum_groups(tile, matrix, panel, product->groups + row * count_groups(matrix), num_rows);
            for (int i = 0; i < num_rows; i++) finish_row(product, row + i, panel, tile[i]);
        }
    }
}

/* Into which the rows are cut, if the panels alone are too few for the threads. */
INLINE int count_row_shares(const Pool *pool, const Product *product) {
    int wanted = product->num_rows > BLOCKED_ROWS ? TASKS_PER_THREAD * pool_size(pool) : 1;
    return divide_up(wanted, count_panels(product));
}

INLINE void run_panels(Pool *pool, Product *product) {
    int num_shares = max(count_row_shares(pool, product), divide_up(product->num_rows, ROWS_PER_TASK));
    product->rows_per_task = round_up(divide_up(product->num_rows, num_shares), TILE_ROWS);
    int num_tasks = count_panels(product) * divide_up(product->num_rows, product->rows_per_task);
    parallel_for(pool, num_tasks, multiply_panel, product);
}

INLINE void run_on_shorts(Pool *pool, Product product) {
    const Matrix *matrix = product.matrix;
    int16_t *rounded = pool_scratch(pool);
    float steps[product.num_rows];
    for (size_t row = 0; row < (size_t)product.num_rows; row++)
        steps[row] = round_row(matrix, product.input + row * matrix->num_inputs,
                               rounded + row * 2 * depth_of(matrix));
    product.input = (const float *)rounded;
    product.steps = steps;
    run_panels(pool, &product);
}

INLINE void run_on_groups(Pool *pool, Product product) {
    Rounding rounding = {product.matrix, product.input, pool_scratch(pool), product.num_rows};
    round_in_groups(pool, &rounding);
    product.groups = rounding.groups;
    int num_panels = count_panels(&product), share = num_panels / (TASKS_PER_THREAD * pool_size(pool));
    product.panels_per_task = product.num_rows > BLOCKED_ROWS ? max(1, min(share, BLOCK_PANELS)) : 1;
    int num_tiles = count_tiles(product.matrix, product.num_rows);
    product.tiles_per_task = divide_up(num_tiles, count_row_shares(pool, &product));
    int num_tasks = divide_up(num_panels, product.panels_per_task) * divide_up(num_tiles, product.tiles_per_task);
    parallel_for(pool, num_tasks, multiply_group_panels, &product);
}

/* Rounds as many rows at a time as the pool has room for. Either way an input takes under 2 bytes. */
INLINE void run_rounded(Pool *pool, Product rest) {
    const Matrix *matrix = rest.matrix;
    int room = SCRATCH_BYTES / sizeof(int16_t) / round_up(matrix->num_inputs, LANES);
    int most = matrix->format == INT8 ? min(room, ROWS_PER_TASK) : room;
    while (rest.num_rows) {
        Product part = rest;
        part.num_rows = divide_up(rest.num_rows, divide_up(rest.num_rows, most));
        if (matrix->format == INT8) run_on_shorts(pool, part);
        else run_on_groups(pool, part);
        rest.input += (size_t)part.num_rows * matrix->num_inputs;
        rest.output += (size_t)part.num_rows * rest.output_stride;
        rest.num_rows -= part.num_rows;
    }
}

KERNEL void run_product(Pool *pool, Product product) {
    if (count_panels(&product) <= 0 || !product.num_rows) return;
    if (product.matrix->format >= INT8) run_rounded(pool, product);
    else run_panels(pool, &product);
}

INLINE void multiply(Pool *pool, const Matrix *matrix, const float *input, float *output,
                     int num_rows, Finish finish) {
    run_product(pool, (Product){matrix, input, output, matrix->num_outputs, num_rows, finish});
}

KERNEL void linear(Pool *pool, const Matrix *matrix, const float *input, float *output,
                   int num_rows) {
    double began = now();
    multiply(pool, matrix, input, output, num_rows, OVERWRITE);
    pool_seconds(pool)->linear += now() - began;
}
