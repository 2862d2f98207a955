/* The inner loop of every product: a few rows times a panel two vectors wide.
 *
 * Each weight is read once for all the rows, so a step of a few tokens costs what one token does.
 * Each output is one chain of multiply-adds in input order, whatever the number of rows.
 */
#pragma once

#include "narrow.h"

#define PANEL_WIDTH (2 * LANES)

typedef Vector Tile[TILE_ROWS][2];
typedef Integers IntegerTile[TILE_ROWS][2];

/* Runs `with(n)` for the constant n that equals num_rows, so that a tile stays in registers. */
#define ROWS_CASE(n, with) if (n <= TILE_ROWS && num_rows == n) with(min(n, TILE_ROWS));
#define FIX_ROWS(with)                                                      \
    ROWS_CASE(1, with) ROWS_CASE(2, with) ROWS_CASE(3, with) ROWS_CASE(4, with) \
    ROWS_CASE(5, with) ROWS_CASE(6, with) ROWS_CASE(7, with) ROWS_CASE(8, with)

INLINE void copy_rows(Tile target, Tile source, const int num_rows) {
    UNROLLED for (int row = 0; row < num_rows; row++)
        target[row][0] = source[row][0], target[row][1] = source[row][1];
}

INLINE void add_weighted(Tile sums, const float *input, size_t input_stride,
                         const Vector weights[2], const int num_rows) {
    UNROLLED for (int row = 0; row < num_rows; row++) {
        Vector x = broadcast(input[row * input_stride]);
        sums[row][0] = multiply_add(weights[0], x, sums[row][0]);
        sums[row][1] = multiply_add(weights[1], x, sums[row][1]);
    }
}

/* Adds one input of each row, times its weights. */
INLINE void add_input(Tile sums, const float *input, size_t input_stride, const char *weights,
                      const int num_rows, const Format format) {
    Vector left = load(weights), right;
    if (format == BF16) { /* a lane holds two weights, each the top half of a float */
        right = (Vector)((Bits)left & 0xffff0000);
        left = (Vector)((Bits)left << 16);
    } else if (format == FP16) {
        left = widen_halves(weights);
        right = widen_halves(weights + sizeof(Vector) / 2);
    } else {
        right = load(weights + sizeof(Vector));
    }
    add_weighted(sums, input, input_stride, (Vector[]){left, right}, num_rows);
}

/* The same for two 16-bit inputs at once. A lane holds their four 8-bit weights. */
INLINE void add_two_inputs(IntegerTile sums, const float *pair, size_t pair_stride, const char *weights,
                           const int num_rows) {
    Shorts left = even_bytes((Integers)load(weights)), right = odd_bytes((Integers)load(weights));
    UNROLLED for (int row = 0; row < num_rows; row++) {
        Vector x = broadcast_word(pair + row * pair_stride);
        sums[row][0] = add_pairs(left, x, sums[row][0]);
        sums[row][1] = add_pairs(right, x, sums[row][1]);
        KEEP_IN_REGISTER(sums[row][0]);
        KEEP_IN_REGISTER(sums[row][1]);
    }
}

/* Of a product in any format, so that one loop serves all. The compiler drops the half not used. */
typedef struct {
    Tile floats;
    IntegerTile integers;
} Sums;

/* In INT8, an input is a pair. */
INLINE void add_in_format(Sums *sums, const float *input, size_t input_stride, const char *weights,
                          const int num_rows, const Format format) {
    if (format == INT8) add_two_inputs(sums->integers, input, input_stride, weights, num_rows);
    else add_input(sums->floats, input, input_stride, weights, num_rows, format);
}

INLINE Vector sum_at(const Sums *sums, int row, int half, const Format format) {
    return format == INT8 ? __builtin_convertvector(sums->integers[row][half], Vector) : sums->floats[row][half];
}

/* The next tile's share of the remaining rows: nine rows run faster as 5 + 4 than as 8 + 1. */
INLINE int next_tile_rows(int remaining) {
    return divide_up(remaining, divide_up(remaining, TILE_ROWS));
}
