/* Where a batch's rows live in the KV cache, and putting their keys and values there.
 *
 * One head's keys in a block are a matrix from dimensions to tokens, and its values one from tokens
 * to dimensions. Each lies panel by panel, as tile.h reads it. In INT8, the tokens' steps follow.
 */
#pragma once

#include "norm.h"
#include "pass.h"
#include "tile.h"

#define CACHE_ROWS_PER_TASK 32

INLINE const int32_t *blocks_of(const Pass *pass, int row) {
    return pass->batch->blocks + pass->rows[row].span->tables[pass->layer->attention.slides];
}

/* Query heads come first, and then keys', values' and the gate's. */
INLINE float *head_of(const Pass *pass, size_t row, int head) {
    return pass->projected + row * pass->projected_width + head * pass->layer->attention.head_dim;
}

INLINE size_t bytes_of(Format format) { return format == INT8 ? 1 : format == FP16 ? 2 : 4; }

INLINE size_t bytes_per_matrix(const Pass *pass) {
    return BLOCK_SIZE * pass->layer->attention.padded_head_dim * bytes_of(pass->decoder->cache_format);
}

/* Of one head's keys in a block, or of its values. */
INLINE size_t bytes_per_side(const Pass *pass) {
    return bytes_per_matrix(pass) + (pass->decoder->cache_format == INT8) * BLOCK_SIZE * sizeof(float);
}

INLINE float *steps_of(const Pass *pass, char *side) { return (float *)(side + bytes_per_matrix(pass)); }

INLINE size_t place_in_matrix(Format format, size_t input, size_t output, size_t num_inputs) {
    size_t panel = output / PANEL_WIDTH * num_inputs * PANEL_WIDTH;
    if (format != INT8) return panel + input * PANEL_WIDTH + output % PANEL_WIDTH;
    return panel + input / 2 * sizeof(Vector) + output % LANES * 4 + input % 2 * 2 + output / LANES % 2;
}

INLINE char *keys_of(const Pass *pass, size_t block, int kv_head) {
    const Attention *attention = &pass->layer->attention;
    return attention->cache + block * attention->block_bytes + kv_head * 2 * bytes_per_side(pass);
}

INLINE char *values_of(const Pass *pass, size_t block, int kv_head) {
    return keys_of(pass, block, kv_head) + bytes_per_side(pass);
}

/* A query or key head's norm and then its RoPE, where the layer has them. */
INLINE void position_head(const Pass *pass, size_t row, const float *input, const float *gain,
                          float *output) {
    const Decoder *decoder = pass->decoder;
    int head_dim = pass->layer->attention.head_dim, rope = pass->layer->attention.rope;
    if (gain) normalize(input, gain, output, head_dim, decoder->norm_epsilon);
    else memcpy(output, input, head_dim * sizeof(float));
    if (rope < 0) return;
    int half = decoder->ropes[rope].width / 2;
    const float *cosines = pass->rotations + row * offset_of_rope(decoder, MAX_ROPES) +
                           offset_of_rope(decoder, rope), *sines = cosines + half;
    for (int i = 0; i < half; i += LANES) {
        int count = half - i;
        Vector first = load_some(output + i, count, 0);
        Vector second = load_some(output + half + i, count, 0);
        Vector cosine = load_some(cosines + i, count, 0), sine = load_some(sines + i, count, 0);
        store_some(output + i, first * cosine - second * sine, count);
        store_some(output + half + i, second * cosine + first * sine, count);
    }
}

INLINE void cache_head(const Pass *pass, const float *head, char *side, int token, const int is_key) {
    const Attention *attention = &pass->layer->attention;
    const Format format = pass->decoder->cache_format;
    float step = 1;
    if (format == INT8) steps_of(pass, side)[token] = step = largest_size(head, attention->head_dim) / INT8_MAX;
    for (int d = 0; d < attention->head_dim; d += LANES) { /* the cache's heads are padded with zeros */
        Vector numbers = load_some(head + d, attention->head_dim - d, 0);
#define PLACE(format) (is_key ? place_in_matrix(format, d + i, token, attention->padded_head_dim) \
                              : place_in_matrix(format, token, d, BLOCK_SIZE) + i * (format == INT8 ? 4 : 1))
        if (format == INT8) {
            Integers nearest = (Integers)(numbers / step + ROUNDER);
            for (int i = 0; i < LANES; i++) side[PLACE(INT8)] = (char)nearest[i];
        } else if (format == FP16) {
            Bits halves = round_to_halves(numbers);
            for (int i = 0; i < LANES; i++) ((uint16_t *)side)[PLACE(FP16)] = halves[i];
        } else
            for (int i = 0; i < LANES; i++) ((float *)side)[PLACE(FP32)] = numbers[i];
#undef PLACE
    }
}

KERNEL void cache_rows(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Attention *attention = &pass->layer->attention;
    int kv_head = task % attention->num_kv_heads, head_dim = attention->head_dim;
    int first = task / attention->num_kv_heads * CACHE_ROWS_PER_TASK;
    float positioned[head_dim];
    for (int row = first; row < min(first + CACHE_ROWS_PER_TASK, pass->batch->num_rows); row++) {
        int place = pass->rows[row].place, token = place % BLOCK_SIZE;
        int block = blocks_of(pass, row)[place / BLOCK_SIZE];

        float *key = head_of(pass, row, attention->num_heads + kv_head);
        position_head(pass, row, key, attention->key_norm, positioned);
        cache_head(pass, positioned, keys_of(pass, block, kv_head), token, 1);
        float *value = key + attention->has_values * attention->num_kv_heads * head_dim;
        if (attention->norms_values)
            rescale(value, inverse_rms(value, head_dim, pass->decoder->norm_epsilon), value, head_dim);
        cache_head(pass, value, values_of(pass, block, kv_head), token, 0);
        if (pass->decoder->cache_format == INT8) /* a NaN among the values shows only in the scores */
            steps_of(pass, keys_of(pass, block, kv_head))[token] += 0 * steps_of(pass, values_of(pass, block, kv_head))[token];
    }
}

KERNEL void cache_keys_and_values(Pool *pool, const Pass *pass) {
    int num_runs = divide_up(pass->batch->num_rows, CACHE_ROWS_PER_TASK);
    parallel_for(pool, pass->layer->attention.num_kv_heads * num_runs, cache_rows, pass);
}
