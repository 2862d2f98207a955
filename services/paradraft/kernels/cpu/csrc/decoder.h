/* A whole stack of pre-norm decoder layers in one call, so that Python runs once a step. */
#pragma once

#include "attention.h"
#include "mlp.h"
#include "recurrent.h"

/* The jobs of a pass, whose memory is one allocation. What a model leaves unused is never touched. */
typedef struct {
    Pass pass;
    Attending attending;
    Recurring recurring;
    Workbench bench;
    char *memory;
    size_t num_bytes;
} Work;

INLINE void *take(Work *work, size_t count, size_t size) {
    size_t first = work->num_bytes;
    work->num_bytes += (count * size / CACHE_LINE + 1) * CACHE_LINE;
    return work->memory ? work->memory + first : NULL;
}

/* Without memory, it only counts the bytes. */
KERNEL void lay_out(Work *work, Pool *pool, const Decoder *decoder, const Batch *batch) {
    size_t num_rows = batch->num_rows, num_steps = num_rows;
    for (int i = 0; i < batch->num_spans; i++) num_steps += batch->spans[i].num_replayed;
    size_t narrow = decoder->hidden_size * sizeof(float), wide = decoder->max_width * sizeof(float);
    work->num_bytes = 0;
    work->pass = (Pass){decoder, batch, .rows = take(work, num_rows, sizeof(Row))};
    work->pass.rotations = take(work, num_rows, offset_of_rope(decoder, MAX_ROPES) * sizeof(float));
    work->pass.projected = take(work, num_rows, wide), work->pass.mixed = take(work, num_rows, wide);
    work->attending = (Attending){&work->pass, .desk_bytes = bytes_per_desk(decoder->max_head_dim)};
    work->attending.bunches = take(work, num_rows * decoder->max_heads, sizeof(Bunch));
    work->attending.desks = take(work, pool_size(pool), work->attending.desk_bytes);
    work->recurring = (Recurring){&work->pass, take(work, batch->num_spans, sizeof(Stretch))};
    work->recurring.steps = take(work, num_steps, wide);

    Workbench *bench = &work->bench;
    *bench = (Workbench){pool, decoder};
    bench->normed = take(work, num_rows, narrow), bench->change = take(work, num_rows, narrow);
    bench->mixture = take(work, num_rows, narrow), bench->gated = take(work, num_rows, wide);

    size_t num_choices = num_rows * decoder->max_chosen;
    Mixing *mixing = &bench->mixing;
    *mixing = (Mixing){.input = bench->normed, .gating = decoder->has_gelu ? TIMES_GELU : TIMES_SILU, .pool = pool};
    mixing->shares = take(work, num_choices ? num_rows : 0, wide);
    mixing->duties = take(work, num_choices, sizeof(Duty));
    mixing->choices = take(work, num_choices, sizeof(Choice));
    mixing->rows = take(work, num_choices, narrow);
    mixing->gated = take(work, num_choices, decoder->max_expert_width * sizeof(float));
}

INLINE int begin_work(Work *work, Pool *pool, const Decoder *decoder, const Batch *batch) {
    work->memory = NULL;
    lay_out(work, pool, decoder, batch);
    if (!(work->memory = aligned_alloc(CACHE_LINE, work->num_bytes))) return 0;
    lay_out(work, pool, decoder, batch);
    locate_rows(&work->pass);
    Stretch next = {0, 0};
    for (int i = 0; i < batch->num_spans; i++) {
        work->recurring.stretches[i] = next;
        next.first_row += batch->spans[i].num_rows;
        next.first_step += batch->spans[i].num_replayed + batch->spans[i].num_rows;
    }
    return 1;
}

/* It may leave out the columns before first_column. */
INLINE void project(Pool *pool, Pass *pass, const float *input, int first_column) {
    const Matrix *parts = pass->layer->inputs;
    pass->projected_width = 0;
    for (int part = 0; part < 4; part++) pass->projected_width += parts[part].num_outputs;
    for (int part = 0, column = 0; part < 4; column += parts[part++].num_outputs)
        run_product(pool, (Product){&parts[part], input, pass->projected + column, pass->projected_width,
                                    pass->batch->num_rows, OVERWRITE,
                                    max(0, first_column - column) / PANEL_WIDTH});
}

/* All that follows the mixer, for consecutive rows. */
INLINE void finish_layer(Work *work, float *hidden, size_t first_row, int num_rows) {
    const Pass *pass = &work->pass;
    const Layer *layer = pass->layer;
    size_t width = pass->decoder->hidden_size, own_width = layer->own_down.num_inputs;
    size_t stride = own_width * pass->decoder->num_layers, depth = layer - pass->decoder->layers;
    float *stream = hidden + first_row * width;
    work->bench.num_rows = num_rows;
    add_product(&work->bench, &layer->output, pass->mixed + first_row * layer->output.num_inputs,
                layer->after_mixer_norm, stream);
    feed_forward(&work->bench, layer, stream);
    if (own_width)
        add_own_input(&work->bench, layer, pass->batch->layer_inputs + first_row * stride + depth * own_width,
                      stride, stream);
    if (layer->scale != 1) rescale(stream, layer->scale, stream, num_rows * width);
}

INLINE void run_layer(Pool *pool, Work *work, float *hidden, const float *input) {
    Pass *pass = &work->pass;
    int num_rows = work->bench.num_rows = pass->batch->num_rows;
    if (!input) norm_rows(&work->bench, hidden, pass->layer->mixer_norm, work->bench.normed);
    project(pool, pass, input ? input : work->bench.normed, 0);
    double began = now();
    if (pass->layer->recurrent.memory) recur(pool, &work->recurring);
    else attend(pool, &work->attending);
    pool_seconds(pool)->attention += now() - began;

    for (int first = 0, end = 0; first < num_rows; first = ++end) {
        while (end < num_rows && is_needed(pass, end)) end++;
        if (end > first) finish_layer(work, hidden, first, end - first);
    }
}

KERNEL int forward(Pool *pool, const Decoder *decoder, const Batch *batch, float *hidden,
                   const float *first_input, const int32_t *tap_layers, int num_taps, float *taps) {
    size_t num_rows = batch->num_rows, width = decoder->hidden_size;
    double began = now();
    Work work;
    if (!begin_work(&work, pool, decoder, batch)) return -1;
    for (int depth = 0, tap = 0;; depth++) {
        if (tap < num_taps && tap_layers[tap] == depth) {
            for (size_t row = 0; row < num_rows; row++)
                memcpy(taps + (row * num_taps + tap) * width, hidden + row * width,
                       width * sizeof(float));
            tap++;
        }
        if (depth == decoder->num_layers) break;
        work.pass.layer = &decoder->layers[depth];
        work.pass.is_final = depth >= decoder->last_writer && tap == num_taps;
        run_layer(pool, &work, hidden, depth ? NULL : first_input);
    }
    free(work.memory);
    pool_seconds(pool)->decoder += now() - began;
    return 0;
}

KERNEL int store_context(Pool *pool, const Decoder *decoder, const Batch *batch,
                         const float *context) {
    Work work;
    if (!begin_work(&work, pool, decoder, batch)) return -1;
    for (int depth = 0; depth < decoder->num_layers; depth++) {
        const Attention *attention = &(work.pass.layer = &decoder->layers[depth])->attention;
        project(pool, &work.pass, context, attention->num_heads * attention->head_dim);
        cache_keys_and_values(pool, &work.pass);
    }
    free(work.memory);
    return 0;
}
