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
        .qkv = allocate_floats(num_rows * qkv_width(decoder)),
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

/* It may leave out the heads before first_head. */
INLINE void project_heads(Pool *pool, const Pass *pass, const float *input, int first_head) {
    const Matrix *parts = pass->layer->qkv;
    for (int part = 0, column = 0; part < 3; column += parts[part++].num_outputs) {
        int first_panel = max(0, first_head * pass->decoder->head_dim - column) / PANEL_WIDTH;
        run_product(pool, (Product){&parts[part], input, pass->qkv + column,
                                    qkv_width(pass->decoder), pass->num_rows, OVERWRITE, first_panel});
    }
}

/* All that follows attention, for consecutive rows. */
INLINE void finish_layer(Pool *pool, const Pass *pass, const float *attended, float *hidden,
                         float *normed, float *gated, int num_rows) {
    const Layer *layer = pass->layer;
    multiply(pool, &layer->output, attended, hidden, num_rows, ADD_TO_OUTPUT);
    rms_norm(pool, hidden, layer->mlp_norm, normed, num_rows, pass->decoder->hidden_size,
             pass->decoder->norm_epsilon);
    multiply(pool, &layer->gate, normed, gated, num_rows, OVERWRITE);
    multiply(pool, &layer->up, normed, gated, num_rows, GATE_BY_OUTPUT);
    multiply(pool, &layer->down, gated, hidden, num_rows, ADD_TO_OUTPUT);
}

INLINE void run_layer(Pool *pool, const Attention *attention, float *hidden, const float *input,
                      float *normed, float *gated) {
    const Pass *pass = attention->pass;
    const Decoder *decoder = pass->decoder;
    size_t num_rows = pass->num_rows, width = decoder->hidden_size;

    if (!input)
        rms_norm(pool, hidden, pass->layer->attention_norm, normed, num_rows, width,
                 decoder->norm_epsilon);
    project_heads(pool, pass, input ? input : normed, 0);
    double began = now();
    cache_keys_and_values(pool, pass);
    parallel_for(pool, attention->num_tiles, attend_tile, attention);
    pool_seconds(pool)->attention += now() - began;

    for (size_t first = 0, end = 0; first < num_rows; first = ++end) {
        while (end < num_rows && is_needed(pass, end)) end++;
        if (end > first)
            finish_layer(pool, pass, attention->output + first * decoder->num_heads * decoder->head_dim,
                         hidden + first * width, normed, gated, end - first);
    }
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
        pass.is_final = depth == decoder->num_layers - 1 && tap == num_taps;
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
        project_heads(pool, &pass, context, decoder->num_heads);
        cache_keys_and_values(pool, &pass);
    }
    end_pass(&pass);
    return allocated ? 0 : -1;
}
