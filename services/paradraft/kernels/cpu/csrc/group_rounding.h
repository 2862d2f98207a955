/* Rounds inputs to 8-bit integers for a matrix of codes, each group of a row by itself. */
#pragma once

#include "tile.h"

#define GROUPS_PER_TASK 32

typedef struct {
    int8_t inputs[GROUP_SIZE];
    float step;      /* that an input of 1 stands for */
    float total;     /* of the rounded inputs, which the group's offset multiplies */
    float shifts[2]; /* what the codes' zero point takes from the product of each part */
} Group;

typedef struct {
    const Matrix *matrix;
    const float *input;
    Group *groups; /* [tile][group][row of the tile] */
    int num_rows;
} Rounding;

INLINE int count_groups(const Matrix *matrix) { return matrix->num_inputs / GROUP_SIZE; }
INLINE int has_signed_codes(Format format) { return format == CODES_8 || format == CODES_TABLE; }

/* Tiles of nearly equal size, as with next_tile_rows. */
INLINE int first_row_of(int tile, int num_rows) {
    return tile * num_rows / divide_up(num_rows, TILE_ROWS);
}

INLINE void round_group(const Matrix *matrix, const float *input, Group *group) {
    int32_t bits[GROUP_SIZE], largest = bits_of(0x1p-64f); /* as integers, so that a NaN wins */
    memcpy(bits, input, sizeof bits);
    for (int i = 0; i < GROUP_SIZE; i++) largest = max(largest, bits[i] & INT32_MAX);
    float step = broadcast_word(&largest)[0] / INT8_MAX, scale = 1 / step;

    for (int i = 0; i < GROUP_SIZE; i += LANES)
        store((float *)bits + i, load(input + i) * scale + ROUNDER);
    int first = 0, all = 0;
    for (int i = 0; i < GROUP_SIZE; i++) {
        all += group->inputs[i] = (int8_t)bits[i];
        first += i < GROUP_SIZE / 2 ? (int8_t)bits[i] : 0;
    }
    int zero_point = has_signed_codes(matrix->format) ? SIGNED_EXCESS : matrix->zero_point;
    group->step = step;
    group->total = step * all;
    group->shifts[0] = step * -zero_point * (count_parts(matrix->format) == 2 ? first : all);
    group->shifts[1] = step * -zero_point * (all - first);
}

KERNEL void round_groups(const void *job, int task, int thread) {
    const Rounding *rounding = job;
    const Matrix *matrix = rounding->matrix;
    int num_groups = count_groups(matrix), tasks_per_tile = divide_up(num_groups, GROUPS_PER_TASK);
    int tile = task / tasks_per_tile, first = task % tasks_per_tile * GROUPS_PER_TASK;
    size_t first_row = first_row_of(tile, rounding->num_rows);
    size_t end_row = first_row_of(tile + 1, rounding->num_rows);
    Group *next = rounding->groups + first_row * num_groups + first * (end_row - first_row);
    for (int group = first; group < min(first + GROUPS_PER_TASK, num_groups); group++)
        for (size_t row = first_row; row < end_row; row++)
            round_group(matrix, rounding->input + (row * num_groups + group) * GROUP_SIZE, next++);
}

INLINE void round_in_groups(Pool *pool, const Rounding *rounding) {
    int tasks_per_tile = divide_up(count_groups(rounding->matrix), GROUPS_PER_TASK);
    parallel_for(pool, divide_up(rounding->num_rows, TILE_ROWS) * tasks_per_tile, round_groups,
                 rounding);
}
