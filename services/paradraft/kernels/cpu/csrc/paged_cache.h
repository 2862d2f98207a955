/* Where a batch's rows live in the KV cache, and putting their keys and values there. */
#pragma once

#include "narrow.h"
#include "norm.h"

#define CACHE_ROWS_PER_TASK 32

typedef struct {
    const int32_t *blocks; /* of the row's sequence */
    int place;             /* in that sequence's cache */
    int span_end;          /* the place after its span's last row */
    int is_read;           /* its final state is */
} Row;

/* One layer's view of a batch. */
typedef struct {
    const Decoder *decoder;
    const Layer *layer;
    int num_rows;
    int is_final; /* nothing but the final states is made of its outputs */
    Row *rows;
    float *rotations; /* [row]: head_dim / 2 cosines, then as many sines */
    float *qkv;       /* [row]: query heads, key heads, value heads */
} Pass;

INLINE int group_size(const Decoder *decoder) { return decoder->num_heads / decoder->num_kv_heads; }

INLINE int is_needed(const Pass *pass, int row) { return !pass->is_final || pass->rows[row].is_read; }

INLINE int qkv_width(const Decoder *decoder) {
    return (decoder->num_heads + 2 * decoder->num_kv_heads) * decoder->head_dim;
}

INLINE float *head_of(const Pass *pass, size_t row, int head) {
    return pass->qkv + row * qkv_width(pass->decoder) + head * pass->decoder->head_dim;
}

INLINE size_t bytes_of(Format cache_format) { return cache_format == FP16 ? 2 : 4; }

/* Of one head's keys in a block, or of its values. */
INLINE size_t bytes_per_side(const Decoder *decoder) {
    return BLOCK_SIZE * decoder->padded_head_dim * bytes_of(decoder->cache_format);
}

INLINE char *keys_of(const Pass *pass, size_t block, int kv_head) {
    const Decoder *decoder = pass->decoder;
    size_t heads_per_block = (size_t)decoder->num_layers * decoder->num_kv_heads;
    return pass->layer->cache + (block * heads_per_block + kv_head) * 2 * bytes_per_side(decoder);
}

INLINE char *values_of(const Pass *pass, size_t block, int kv_head) {
    return keys_of(pass, block, kv_head) + bytes_per_side(pass->decoder);
}

KERNEL void locate_rows(const Pass *pass, const Batch *batch) {
    const Decoder *decoder = pass->decoder;
    int half = decoder->head_dim / 2;
    Row *row = pass->rows;
    float *rotation = pass->rotations;
    for (const Span *span = batch->spans; span < batch->spans + batch->num_spans; span++)
        for (int i = 0; i < span->num_rows; i++, row++, rotation += 2 * half) {
            int span_end = span->start + span->num_rows;
            *row = (Row){batch->blocks + span->table, span->start + i, span_end, i >= span->num_unread};
            for (int pair = 0; pair < half; pair++) {
                float angle = (float)(span->position + i) * decoder->inverse_frequencies[pair];
                rotation[pair] = cosf(angle) * decoder->rope_magnitude;
                rotation[half + pair] = sinf(angle) * decoder->rope_magnitude;
            }
        }
}

/* A query or key head's norm and then its RoPE, where the layer has them. */
INLINE void position_head(const Pass *pass, size_t row, const float *input, const float *gain,
                          float *output) {
    int head_dim = pass->decoder->head_dim, half = head_dim / 2;
    if (gain) {
        normalize(input, gain, output, head_dim, pass->decoder->norm_epsilon);
        input = output;
    }
    if (!pass->layer->has_rope) {
        memmove(output, input, head_dim * sizeof(float));
        return;
    }
    const float *cosines = pass->rotations + row * head_dim, *sines = cosines + half;
    for (int i = 0; i < half; i += LANES) {
        int count = half - i;
        Vector first = load_some(input + i, count, 0);
        Vector second = load_some(input + half + i, count, 0);
        Vector cosine = load_some(cosines + i, count, 0), sine = load_some(sines + i, count, 0);
        store_some(output + i, first * cosine - second * sine, count);
        store_some(output + half + i, second * cosine + first * sine, count);
    }
}

/* Its numbers go to the places first, first + stride, and so on. */
INLINE void cache_head(const Decoder *decoder, const float *head, void *side, int first, int stride) {
    int head_dim = decoder->head_dim;
    if (decoder->cache_format == FP32)
        for (int d = 0; d < head_dim; d++) ((float *)side)[first + d * stride] = head[d];
    else
        for (int d = 0; d < head_dim; d += LANES) { /* the cache's heads are padded with zeros */
            Bits halves = round_to_halves(load_some(head + d, head_dim - d, 0));
            for (int i = 0; i < LANES; i++) ((uint16_t *)side)[first + (d + i) * stride] = halves[i];
        }
}

KERNEL void cache_rows(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Decoder *decoder = pass->decoder;
    int kv_head = task % decoder->num_kv_heads;
    int first_row = task / decoder->num_kv_heads * CACHE_ROWS_PER_TASK;
    for (int i = first_row; i < min(first_row + CACHE_ROWS_PER_TASK, pass->num_rows); i++) {
        const Row *row = &pass->rows[i];
        int block = row->blocks[row->place / BLOCK_SIZE], token = row->place % BLOCK_SIZE;

        float *key = head_of(pass, i, decoder->num_heads + kv_head);
        position_head(pass, i, key, pass->layer->key_norm, key);
        cache_head(decoder, key, keys_of(pass, block, kv_head), token, BLOCK_SIZE);
        cache_head(decoder, head_of(pass, i, decoder->num_heads + decoder->num_kv_heads + kv_head),
                   values_of(pass, block, kv_head), token * decoder->padded_head_dim, 1);
    }
}

KERNEL void cache_keys_and_values(Pool *pool, const Pass *pass) {
    int num_tasks = pass->decoder->num_kv_heads * divide_up(pass->num_rows, CACHE_ROWS_PER_TASK);
    parallel_for(pool, num_tasks, cache_rows, pass);
}
