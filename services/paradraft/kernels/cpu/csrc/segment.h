/* Attention of a tile of queries to one segment of keys, which stays in the L2 cache meanwhile.
 *
 * Segments begin at fixed places. Keys hidden from a query get a weight of exactly zero, which
 * changes no sum. With an 8-bit cache, queries and weights are rounded to 16 bits.
 */
#pragma once

#include <float.h>

#include "paged_cache.h"

#define SEGMENT_SIZE 256 /* 16-bit weights times 8-bit values would overflow at twice as many */
#define SEGMENT_BLOCKS (SEGMENT_SIZE / BLOCK_SIZE)
#define BLOCK_VECTORS (BLOCK_SIZE / LANES)
#define SCORE_STRIDE (SEGMENT_SIZE + 16) /* spreads rows over the cache sets */

typedef struct {
    int first, end;
} KeyRange;

typedef struct {
    KeyRange visible;
    float scale; /* of its scores */
} Query;

/* A softmax-weighted sum over some keys, before its division. */
typedef struct {
    _Alignas(CACHE_LINE) float peak;
    float total;
    _Alignas(CACHE_LINE) float sums[];
} Partial;

typedef struct {
    char *keys[SEGMENT_BLOCKS], *values[SEGMENT_BLOCKS];
    char *next_keys[SEGMENT_BLOCKS]; /* that will probably be read after these */
    int head_dim, padded_head_dim;
    Format format;
} Segment;

typedef struct {
    KeyRange keys; /* that any of them sees, from the segment's start */
    int origin;    /* that start */
    int num_queries;
    const Query *queries;
    const float *heads; /* theirs, padded_head_dim apart */
} QueryTile;

INLINE size_t bytes_per_partial(int padded_head_dim) { return sizeof(Partial) + padded_head_dim * sizeof(float); }

INLINE Partial *partial_at(void *partials, size_t index, int padded_head_dim) {
    return (Partial *)((char *)partials + index * bytes_per_partial(padded_head_dim));
}

/* Adds `depth` inputs times their weights. It also prefetches as many bytes, from that offset in
 * several blocks side by side, for panel.h's reason. */
INLINE void accumulate(Sums *sums, const float *input, size_t input_stride, const char *weights,
                       size_t depth, char *const *upcoming, size_t offset, const int num_rows,
                       const Format format) {
    const size_t input_bytes = sizeof(Vector) * (format == FP32 ? 2 : 1);
    size_t k = 0;
    for (; k + NUM_STREAMS <= depth; offset += input_bytes)
        UNROLLED for (int stream = 0; stream < NUM_STREAMS; stream++, k++) {
            for (size_t line = 0; line < input_bytes; line += CACHE_LINE)
                __builtin_prefetch(upcoming[stream] + offset + line);
            add_in_format(sums, input + k, input_stride, weights + k * input_bytes, num_rows, format);
        }
    for (; k < depth; k++)
        add_in_format(sums, input + k, input_stride, weights + k * input_bytes, num_rows, format);
}

INLINE void score_keys(const Segment *segment, const QueryTile *tile, float *scores, const int num_rows,
                       const Format format) {
    const size_t width = segment->padded_head_dim, token_bytes = width * bytes_of(format);
    const size_t depth = format == INT8 ? divide_up(segment->head_dim, 2) : segment->head_dim;
    const size_t stretch = NUM_STREAMS * BLOCK_SIZE; /* of keys, whose values are prefetched together */
    for (size_t key = tile->keys.first / PANEL_WIDTH * PANEL_WIDTH; key < (size_t)tile->keys.end; key += PANEL_WIDTH) {
        const char *keys = segment->keys[key / BLOCK_SIZE];
        const float *steps = (const float *)(keys + BLOCK_SIZE * token_bytes) + key % BLOCK_SIZE;
        Sums sums = {0};
        accumulate(&sums, tile->heads, width, keys + key % BLOCK_SIZE * token_bytes, depth,
                   segment->values + key / stretch * NUM_STREAMS, key % stretch / NUM_STREAMS * token_bytes, num_rows, format);
        UNROLLED for (int row = 0; row < num_rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                Vector score = sum_at(&sums, row, half, format);
                if (format == INT8) score *= load(steps + half * LANES);
                store(scores + row * SCORE_STRIDE + key + half * LANES, score);
            }
    }
}

INLINE void mix_values(const Segment *segment, const QueryTile *tile, const float *weights, const float *steps,
                       Partial *partials, const int num_rows, const Format format) {
    const size_t per_input = format == INT8 ? 2 : 1, width = segment->padded_head_dim, end = tile->keys.end;
    for (size_t column = 0; column < width; column += PANEL_WIDTH) {
        Sums sums = {0};
        for (size_t key = tile->keys.first / per_input * per_input, depth; key < end; key += per_input * depth) {
            size_t block = key / BLOCK_SIZE, token = key % BLOCK_SIZE;
            size_t offset = (column + block % NUM_STREAMS * PANEL_WIDTH / NUM_STREAMS) * BLOCK_SIZE * bytes_of(format);
            depth = divide_up(min(BLOCK_SIZE - token, end - key), per_input);
            accumulate(&sums, weights + key / per_input, SCORE_STRIDE,
                       segment->values[block] + place_in_matrix(format, token, column, BLOCK_SIZE) * bytes_of(format),
                       depth, segment->next_keys + block / NUM_STREAMS * NUM_STREAMS, offset, num_rows, format);
        }
        UNROLLED for (int row = 0; row < num_rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                Vector sum = sum_at(&sums, row, half, format);
                if (format == INT8) sum *= steps[row];
                store(partial_at(partials, row, width)->sums + column + half * LANES, sum);
            }
    }
}

/* In steps of that size. The integers take the place of the first half of the numbers. */
INLINE void round_to_shorts(float *numbers, int first, int end, float step) {
    typedef int16_t Narrow __attribute__((vector_size(2 * LANES)));
    for (int i = first; i < end; i += LANES) {
        Vector shifted = multiply_add(load(numbers + i), broadcast(1 / step), broadcast(ROUNDER));
        Narrow nearest = __builtin_convertvector((Integers)shifted, Narrow);
        memcpy((int16_t *)numbers + i, &nearest, sizeof nearest);
    }
}

/* Turns a query's scores into the weights of the values, and gives what a weight of 1 stands for. */
INLINE float weigh_keys(const Segment *segment, const QueryTile *tile, Query query, float *scores, Partial *partial,
                        const Format format) {
    int first = tile->keys.first / BLOCK_SIZE * BLOCK_SIZE, end = round_up(tile->keys.end, BLOCK_SIZE);
    for (int key = first; key < min(end, query.visible.first - tile->origin); key++) scores[key] = -INFINITY;
    for (int key = max(first, query.visible.end - tile->origin); key < end; key++) scores[key] = -INFINITY;

    Vector largest = broadcast(-FLT_MAX), total = broadcast(0.f), heaviest = broadcast(0x1p-64f);
    for (int key = first; key < end; key += 2 * LANES)
        largest = larger(larger(load(scores + key), load(scores + key + LANES)), largest);
    float peak = partial->peak = max_of_lanes(largest);
    for (size_t key = first; key < (size_t)end; key += BLOCK_SIZE) {
        const float *steps = (const float *)(segment->values[key / BLOCK_SIZE] + BLOCK_SIZE * segment->padded_head_dim);
        Vector weights[BLOCK_VECTORS];
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) weights[i] = (load(scores + key + i * LANES) - peak) * query.scale;
        exponentiate(weights, BLOCK_VECTORS);
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            total += weights[i];
            if (format == INT8) { /* a hidden value's step may be NaN */
                weights[i] = (Vector)((Integers)(weights[i] * load(steps + i * LANES)) & (weights[i] != 0.f));
                heaviest = larger(weights[i], heaviest);
            }
            store(scores + key + i * LANES, weights[i]);
        }
    }
    partial->total = sum_of_lanes(total);
    if (format != INT8) return 1;
    float step = max_of_lanes(heaviest) / INT16_MAX;
    round_to_shorts(scores, first, end, step);
    return step;
}

INLINE void attend_fixed(const Segment *segment, const QueryTile *tile, Partial *partials, const Format format) {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS * SCORE_STRIDE], steps[TILE_ROWS];
    int num_rows = tile->num_queries;
#define SCORE(rows) score_keys(segment, tile, scores, rows, format)
#define MIX(rows) mix_values(segment, tile, scores, steps, partials, rows, format)
    FIX_ROWS(SCORE)
    for (int row = 0; row < num_rows; row++)
        steps[row] = weigh_keys(segment, tile, tile->queries[row], scores + row * SCORE_STRIDE,
                                partial_at(partials, row, segment->padded_head_dim), format);
    FIX_ROWS(MIX)
#undef MIX
#undef SCORE
}

/* Fills a partial for each query. One that sees none of the keys gets a total of 0. */
KERNEL __attribute__((noinline)) void attend_segment(const Segment *segment, const QueryTile *tile, Partial *partials) {
    if (segment->format == INT8) attend_fixed(segment, tile, partials, INT8);
    else if (segment->format == FP16) attend_fixed(segment, tile, partials, FP16);
    else attend_fixed(segment, tile, partials, FP32);
}

/* Always in the order of the segments. A sum of no keys has a total of 0. */
INLINE void add_partial(Partial *sum, const Partial *later, float scale, int padded_head_dim) {
    if (later->total == 0) return;
    if (sum->total == 0) {
        memcpy(sum, later, bytes_per_partial(padded_head_dim));
        return;
    }
    float peak = sum->peak > later->peak ? sum->peak : later->peak;
    Vector shrinks = exponential(((Vector){sum->peak, later->peak} - peak) * scale);
    for (int d = 0; d < padded_head_dim; d += LANES)
        store(sum->sums + d, load(sum->sums + d) * shrinks[0] + load(later->sums + d) * shrinks[1]);
    sum->peak = peak, sum->total = sum->total * shrinks[0] + later->total * shrinks[1];
}
