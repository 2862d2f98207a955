/* Rounds inputs to 8-bit integers for a matrix of codes, each group of a row by itself. */
#pragma once

#include "tile.h"

#define GROUPS_PER_TASK 32

typedef struct {
    int8_t inputs[GROUP_SIZE];
    float step;      /* that an input of 1 stands for */
    float total;     /* of the rounded inputs, which the group's offset multiplies */
    float shifts[2]; /* what the codes' zero point takes from the product of each part */
    int16_t starts[2][2]; /* of each part's short partial sums: what the codes' centre takes */
} Group;

typedef struct {
    const Matrix *matrix;
    const float *input;
    Group *groups; /* [tile][group][row of the tile] */
    int num_rows;
} Rounding;

INLINE int count_groups(const Matrix *matrix) { return matrix->num_inputs / GROUP_SIZE; }
INLINE int has_signed_codes(Format format) { return format == CODES_8 || format == CODES_TABLE; }

/* Less this, a part's codes have products whose sum fits 16 bits, even if it wraps on the way. */
INLINE int centre_of(Format format) {
    return !HAS_SHORT_PARTIALS ? 0 : format == CODES_6 ? 32 : format == CODES_5 ? 16 : 0;
}

/* With 16 registers, six rows of 6-bit codes are slower than two tiles of three. */
INLINE int count_tiles(const Matrix *matrix, int num_rows) {
    int is_cramped = TILE_ROWS == 6 && HAS_SHORT_PARTIALS && matrix->format == CODES_6 && num_rows >= 6;
    return divide_up(num_rows, is_cramped ? 4 : TILE_ROWS);
}

/* Tiles of nearly equal size, as with next_tile_rows. */
INLINE int first_row_of(const Matrix *matrix, int tile, int num_rows) {
    return tile * num_rows / count_tiles(matrix, num_rows);
}

INLINE void round_group(const Matrix *matrix, const float *input, Group *group) {
    float step = largest_size(input, GROUP_SIZE) / INT8_MAX, scale = 1 / step;
    int32_t bits[GROUP_SIZE];
    for (int i = 0; i < GROUP_SIZE; i += LANES)
        store((float *)bits + i, load(input + i) * scale + ROUNDER);
    for (int i = 0; i < GROUP_SIZE; i++) group->inputs[i] = (int8_t)bits[i];
    int16_t sums[2][2] = {0}; /* by half of the group, and by half of a quad */
    UNROLLED for (int quad = 0; quad < GROUP_SIZE / 4; quad++)
        UNROLLED for (int i = 0; i < 4; i++) sums[quad / 4][i / 2] += bits[4 * quad + i];
    group->step = step;
    group->total = step * (sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);

    int centre = centre_of(matrix->format);
    int zero_point = has_signed_codes(matrix->format) ? SIGNED_EXCESS : matrix->zero_point;
    for (int half = 0; half < 2 && count_parts(matrix->format) == 1; half++) sums[0][half] += sums[1][half];
    for (int part = 0; part < 2; part++) {
        group->shifts[part] = step * (centre - zero_point) * (sums[part][0] + sums[part][1]);
        for (int half = 0; half < 2; half++) group->starts[part][half] = -centre * sums[part][half];
    }
}

KERNEL void round_groups(const void *job, int task, int thread) {
    const Rounding *rounding = job;
    const Matrix *matrix = rounding->matrix;
    int num_groups = count_groups(matrix), tasks_per_tile = divide_up(num_groups, GROUPS_PER_TASK);
    int tile = task / tasks_per_tile, first = task % tasks_per_tile * GROUPS_PER_TASK;
    size_t first_row = first_row_of(matrix, tile, rounding->num_rows);
    size_t end_row = first_row_of(matrix, tile + 1, rounding->num_rows);
    Group *next = rounding->groups + first_row * num_groups + first * (end_row - first_row);
    for (int group = first; group < min(first + GROUPS_PER_TASK, num_groups); group++)
        for (size_t row = first_row; row < end_row; row++)
            round_group(matrix, rounding->input + (row * num_groups + group) * GROUP_SIZE, next++);
}

INLINE void round_in_groups(Pool *pool, const Rounding *rounding) {
    int tasks_per_tile = divide_up(count_groups(rounding->matrix), GROUPS_PER_TASK);
    parallel_for(pool, count_tiles(rounding->matrix, rounding->num_rows) * tasks_per_tile,
                 round_groups, rounding);
}
