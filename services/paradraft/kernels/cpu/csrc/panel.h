/* Reading one panel of a packed matrix.
 *
 * A core reads memory faster from several places at once than from one. So a matrix lies in
 * NUM_STREAMS equal parts, and a panel's inputs are dealt out to them in turn.
 */
#pragma once

#include "tile.h"

#define PREFETCH_BYTES (32 * sizeof(Vector)) /* in each stream. A wider core gets there sooner */
#define MAX_UNROLLED_ROWS (LANES == 16 ? TILE_ROWS : 4) /* more would run short of registers */

/* Inputs as add_input counts them. */
INLINE int depth_of(const Matrix *matrix) {
    return matrix->format == INT8 ? divide_up(matrix->num_inputs, 2) : matrix->num_inputs;
}

INLINE void sum_panel_fixed(Tile tile, const Matrix *matrix, int panel, const float *input,
                            const int num_rows, const Format format) {
    const size_t input_bytes = sizeof(Vector) * (format == FP32 ? 2 : 1);
    size_t depth = depth_of(matrix), stream_bytes = matrix->stream_bytes, k = 0;
    const char *first = matrix->weights + panel * input_bytes * divide_up(depth, NUM_STREAMS);
    Sums sums = {0};
#define ADD_INPUT(stream, turn) {                                                              \
        const char *weights = first + (stream) * stream_bytes + (turn) * input_bytes;          \
        for (size_t line = 0; line < input_bytes; line += CACHE_LINE)                          \
            __builtin_prefetch(weights + line + PREFETCH_BYTES);                               \
        add_in_format(&sums, input + k, depth, weights, num_rows, format);                     \
    }
    /* Working out each address would take as long as the products. */
    for (size_t turn = 0; num_rows <= MAX_UNROLLED_ROWS && turn < depth / NUM_STREAMS; turn++)
        UNROLLED for (int stream = 0; stream < NUM_STREAMS; stream++, k++) ADD_INPUT(stream, turn)
    for (; k < depth; k++) ADD_INPUT(k % NUM_STREAMS, k / NUM_STREAMS)
#undef ADD_INPUT
    UNROLLED for (int row = 0; row < num_rows; row++)
        tile[row][0] = sum_at(&sums, row, 0, format), tile[row][1] = sum_at(&sums, row, 1, format);
}

/* tile = input x panel, for 1 to TILE_ROWS rows. */
KERNEL void sum_panel(Tile tile, const Matrix *matrix, int panel, const float *input,
                      int num_rows) {
#define SUM(rows)                                                                          \
    switch (matrix->format) {                                                              \
    case FP32: sum_panel_fixed(tile, matrix, panel, input, rows, FP32); break;             \
    case BF16: sum_panel_fixed(tile, matrix, panel, input, rows, BF16); break;             \
    case FP16: sum_panel_fixed(tile, matrix, panel, input, rows, FP16); break;             \
    default: sum_panel_fixed(tile, matrix, panel, input, rows, INT8);                      \
    }
    FIX_ROWS(SUM)
#undef SUM
}
