/* Where a batch's rows live in the KV cache, and putting their keys and values there. */
#pragma once

#include "narrow.h"
#include "norm.h"
#include "pass.h"

#define CACHE_ROWS_PER_TASK 32

INLINE const int32_t *blocks_of(const Pass *pass, int row) {
    return pass->batch->blocks + pass->rows[row].span->tables[pass->layer->attention.slides];
}

/* Query heads come first, and then keys', values' and the gate's. */
INLINE float *head_of(const Pass *pass, size_t row, int head) {
    return pass->projected + row * pass->projected_width + head * pass->layer->attention.head_dim;
}

INLINE size_t bytes_of(Format cache_format) { return cache_format == FP16 ? 2 : 4; }

/* Of one head's keys in a block, or of its values. */
INLINE size_t bytes_per_side(const Pass *pass) {
    return BLOCK_SIZE * pass->layer->attention.padded_head_dim * bytes_of(pass->decoder->cache_format);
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

/* Its numbers go to the places first, first + stride, and so on. */
INLINE void cache_head(const Pass *pass, const float *head, void *side, int first, int stride) {
    int head_dim = pass->layer->attention.head_dim;
    if (pass->decoder->cache_format == FP32)
        for (int d = 0; d < head_dim; d++) ((float *)side)[first + d * stride] = head[d];
    else
        for (int d = 0; d < head_dim; d += LANES) { /* the cache's heads are padded with zeros */
            Bits halves = round_to_halves(load_some(head + d, head_dim - d, 0));
            for (int i = 0; i < LANES; i++) ((uint16_t *)side)[first + (d + i) * stride] = halves[i];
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
        cache_head(pass, positioned, keys_of(pass, block, kv_head), token, BLOCK_SIZE);
        float *value = key + attention->has_values * attention->num_kv_heads * head_dim;
        if (attention->norms_values)
            rescale(value, inverse_rms(value, head_dim, pass->decoder->norm_epsilon), value, head_dim);
        cache_head(pass, value, values_of(pass, block, kv_head), token * attention->padded_head_dim, 1);
    }
}

KERNEL void cache_keys_and_values(Pool *pool, const Pass *pass) {
    int num_runs = divide_up(pass->batch->num_rows, CACHE_ROWS_PER_TASK);
    parallel_for(pool, pass->layer->attention.num_kv_heads * num_runs, cache_rows, pass);
}
