/* The inner loop of every product: a few rows times a panel two vectors wide.
 *
 * Each weight is read once for all the rows, so a step of a few tokens costs what one token does.
 * Each output is one chain of multiply-adds in input order, whatever the number of rows.
 */
#pragma once

#include "vector.h"

#define PANEL_WIDTH (2 * LANES)

typedef Vector Tile[TILE_ROWS][2];

typedef struct {
    const char *data;
    const char *upcoming; /* prefetched at the pace at which data is read */
    size_t stride;        /* bytes from one input's weights to the next's */
    int depth;            /* number of inputs */
    int is_bf16;
    int read_once; /* then bf16 weights need not push everything else out of the shared cache */
} Panel;

INLINE void accumulate_fixed(Tile tile, const float *input, size_t input_stride, Panel panel,
                             const int num_rows, const int is_bf16, const int read_once) {
    Tile sums; /* stays in registers, because num_rows is a constant here */
#pragma GCC unroll 8
    for (int row = 0; row < num_rows; row++)
        sums[row][0] = tile[row][0], sums[row][1] = tile[row][1];

    for (int k = 0; k < panel.depth; k++) {
        size_t offset = k * panel.stride;
        Vector left = load(panel.data + offset), right;
        if (read_once) __builtin_prefetch(panel.upcoming + offset, 0, 0);
        else __builtin_prefetch(panel.upcoming + offset);
        if (is_bf16) { /* a lane holds two weights, each the top half of a float */
            right = (Vector)((Bits)left & 0xffff0000);
            left = (Vector)((Bits)left << 16);
        } else {
            right = load(panel.data + offset + sizeof(Vector));
            if (sizeof(Vector) == 64) __builtin_prefetch(panel.upcoming + offset + 64);
        }
#pragma GCC unroll 8
        for (int row = 0; row < num_rows; row++) {
            Vector x = broadcast(input[row * input_stride + k]);
            sums[row][0] = multiply_add(left, x, sums[row][0]);
            sums[row][1] = multiply_add(right, x, sums[row][1]);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < num_rows; row++)
        tile[row][0] = sums[row][0], tile[row][1] = sums[row][1];
}

/* tile += input x panel, for 1 to TILE_ROWS rows. */
KERNEL void accumulate(Tile tile, const float *input, size_t input_stride, const Panel *panel,
                       int num_rows) {
#define FIXED(...) accumulate_fixed(tile, input, input_stride, *panel, __VA_ARGS__)
#define CASE(rows)                                    \
    case rows:                                        \
        if (!panel->is_bf16) FIXED(rows, 0, 0);       \
        else if (panel->read_once) FIXED(rows, 1, 1); \
        else FIXED(rows, 1, 0);                       \
        break;
    switch (num_rows) {
        CASE(1) CASE(2) CASE(3) CASE(4)
#if TILE_ROWS > 4
        CASE(5) CASE(6)
#endif
#if TILE_ROWS > 6
        CASE(7) CASE(8)
#endif
    }
#undef CASE
#undef FIXED
}

INLINE void clear(Tile tile) {
    for (int row = 0; row < TILE_ROWS; row++) tile[row][0] = tile[row][1] = broadcast(0.f);
}

/* The next tile's share of the remaining rows: nine rows run faster as 5 + 4 than as 8 + 1. */
INLINE int next_tile_rows(int remaining) {
    return divide_up(remaining, divide_up(remaining, TILE_ROWS));
}
