/* A whole stack of pre-norm decoder layers in one call, so that Python runs once a step. */
#pragma once

#include "attention.h"
#include "linear.h"

INLINE int begin_pass(Pass *pass, const Decoder *decoder, const Batch *batch) {
    size_t num_rows = batch->num_rows;
    *pass = (Pass){
        .decoder = decoder,
        .num_rows = batch->num_rows,
        .rows = malloc(num_rows * sizeof(Row)),
        .rotations = allocate_floats(num_rows * decoder->head_dim),
        .qkv = allocate_floats(num_rows * decoder->layers[0].qkv.num_outputs),
    };
    if (!pass->rows || !pass->rotations || !pass->qkv) return 0;
    locate_rows(pass, batch);
    return 1;
}

INLINE void end_pass(Pass *pass) {
    free(pass->rows);
    free(pass->rotations);
    free(pass->qkv);
}

INLINE int begin_attention(Attention *attention, const Pass *pass, const Batch *batch,
                           int num_threads) {
    int longest = 0;
    for (int i = 0; i < batch->num_spans; i++)
        longest = max(longest, batch->spans[i].start + batch->spans[i].num_rows);
    size_t num_queries = (size_t)batch->num_rows * pass->decoder->num_heads;
    int score_stride = round_up(longest, BLOCK_SIZE) + 16; /* spreads rows over the cache sets */
    *attention = (Attention){
        .pass = pass,
        .tiles = malloc(num_queries * sizeof(QueryTile)),
        .score_stride = score_stride,
        .scores = allocate_floats((size_t)num_threads * TILE_ROWS * score_stride),
        .output = allocate_floats(num_queries * pass->decoder->head_dim),
    };
    if (!attention->tiles || !attention->scores || !attention->output) return 0;
    plan_tiles(attention, batch);
    return 1;
}

INLINE void end_attention(Attention *attention) {
    free(attention->tiles);
    free(attention->scores);
    free(attention->output);
}

INLINE void run_layer(Pool *pool, const Attention *attention, float *hidden, const float *input,
                      float *normed, float *gated) {
    const Pass *pass = attention->pass;
    const Layer *layer = pass->layer;
    int num_rows = pass->num_rows, width = pass->decoder->hidden_size;
    float epsilon = pass->decoder->norm_epsilon;

    if (!input) rms_norm(pool, hidden, layer->attention_norm, normed, num_rows, width, epsilon);
    multiply(pool, &layer->qkv, input ? input : normed, pass->qkv, num_rows, OVERWRITE);
    double began = now();
    cache_keys_and_values(pool, pass);
    parallel_for(pool, attention->num_tiles, attend_tile, attention);
    pool_seconds(pool)->attention += now() - began;
    multiply(pool, &layer->output, attention->output, hidden, num_rows, ADD_TO_OUTPUT);

    rms_norm(pool, hidden, layer->mlp_norm, normed, num_rows, width, epsilon);
    multiply(pool, &layer->gate_up, normed, gated, num_rows, GATE);
    multiply(pool, &layer->down, gated, hidden, num_rows, ADD_TO_OUTPUT);
}

KERNEL int forward(Pool *pool, const Decoder *decoder, const Batch *batch, float *hidden,
                   const float *first_input, const int32_t *tap_layers, int num_taps, float *taps) {
    size_t num_rows = batch->num_rows, width = decoder->hidden_size;
    double began = now();
    Pass pass;
    Attention attention = {0};
    float *normed = allocate_floats(num_rows * width);
    float *gated = allocate_floats(num_rows * decoder->intermediate_size);
    int allocated = begin_pass(&pass, decoder, batch) &&
                    begin_attention(&attention, &pass, batch, pool_size(pool)) && normed && gated;

    for (int depth = 0, tap = 0; allocated; depth++) {
        if (tap < num_taps && tap_layers[tap] == depth) {
            for (size_t row = 0; row < num_rows; row++)
                memcpy(taps + (row * num_taps + tap) * width, hidden + row * width,
                       width * sizeof(float));
            tap++;
        }
        if (depth == decoder->num_layers) break;
        pass.layer = &decoder->layers[depth];
        run_layer(pool, &attention, hidden, depth ? NULL : first_input, normed, gated);
    }

    end_attention(&attention);
    end_pass(&pass);
    free(normed);
    free(gated);
    pool_seconds(pool)->decoder += now() - began;
    return allocated ? 0 : -1;
}

KERNEL int store_context(Pool *pool, const Decoder *decoder, const Batch *batch,
                         const float *context) {
    Pass pass;
    int allocated = begin_pass(&pass, decoder, batch);
    for (int depth = 0; allocated && depth < decoder->num_layers; depth++) {
        pass.layer = &decoder->layers[depth];
        int num_query_panels = decoder->num_heads * decoder->head_dim / PANEL_WIDTH;
        multiply_from(pool, &pass.layer->qkv, context, pass.qkv, pass.num_rows, OVERWRITE,
                      num_query_panels);
        cache_keys_and_values(pool, &pass);
    }
    end_pass(&pass);
    return allocated ? 0 : -1;
}
