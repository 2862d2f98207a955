/* All that a layer does to a row by itself. */
#pragma once

#include "experts.h"

/* Consecutive rows, and room to work on as many. */
typedef struct {
    Pool *pool;
    const Decoder *decoder;
    int num_rows;
    float *normed, *change, *mixture; /* as wide as the stream */
    float *gated;                     /* of the decoder's max_width */
    Mixing mixing;
} Workbench;

INLINE void norm_rows(const Workbench *bench, const float *input, const float *gain, float *output) {
    const Decoder *decoder = bench->decoder;
    rms_norm(bench->pool, input, gain, output, bench->num_rows, decoder->hidden_size, decoder->norm_epsilon);
}

/* Norms the change in place first, unless gain is NULL. */
INLINE void add_change(const Workbench *bench, float *change, const float *gain, float *stream) {
    const Decoder *decoder = bench->decoder;
    run_norm(bench->pool, (Norm){change, gain, change, bench->num_rows, decoder->hidden_size,
                                 decoder->norm_epsilon, stream});
}

INLINE void add_product(const Workbench *bench, const Matrix *matrix, const float *input,
                        const float *gain, float *stream) {
    float *output = gain ? bench->change : stream;
    multiply(bench->pool, matrix, input, output, bench->num_rows, gain ? OVERWRITE : ADD_TO_OUTPUT);
    if (gain) add_change(bench, output, gain, stream);
}

INLINE void open_own_mlp(const Workbench *bench, const Layer *layer) {
    open_mlp(bench->pool, &layer->mlp, bench->mixing.gating, bench->normed, bench->gated, bench->num_rows);
}

/* Fills change, from the MLP that stands beside experts. */
INLINE void run_shared_mlp(const Workbench *bench, const Layer *layer) {
    size_t width = bench->decoder->hidden_size, num_rows = bench->num_rows;
    open_own_mlp(bench, layer);
    multiply(bench->pool, &layer->mlp.down, bench->gated, bench->change, num_rows, OVERWRITE);
    if (!layer->experts.mlp_gate.weights) return;
    multiply(bench->pool, &layer->experts.mlp_gate, bench->normed, bench->gated, num_rows, OVERWRITE);
    for (size_t row = 0; row < num_rows; row++)
        rescale(bench->change + row * width, sigmoid(bench->gated[row]), bench->change + row * width, width);
}

KERNEL void feed_forward(const Workbench *bench, const Layer *layer, float *stream) {
    const Experts *experts = &layer->experts;
    norm_rows(bench, stream, layer->mlp_norm, bench->normed);
    if (!experts->each) {
        open_own_mlp(bench, layer);
        add_product(bench, &layer->mlp.down, bench->gated, layer->after_mlp_norm, stream);
        return;
    }
    if (layer->mlp.gate.weights) run_shared_mlp(bench, layer);
    if (experts->router_norm) norm_rows(bench, stream, experts->router_norm, bench->normed);
    Mixing mixing = bench->mixing;
    mixing.experts = experts;
    multiply(bench->pool, &experts->router, bench->normed, mixing.shares, bench->num_rows, OVERWRITE);
    if (experts->input_norm) norm_rows(bench, stream, experts->input_norm, bench->normed);
    mix_experts(mixing, bench->num_rows, bench->mixture);
    if (experts->output_norm) norm_rows(bench, bench->mixture, experts->output_norm, bench->mixture);
    if (layer->mlp.gate.weights) add_change(bench, bench->change, experts->mlp_output_norm, bench->mixture);
    add_change(bench, bench->mixture, layer->after_mlp_norm, stream);
}

/* An MLP whose gate multiplies the layer's own embedding of each row. Those lie `stride` apart. */
KERNEL void add_own_input(const Workbench *bench, const Layer *layer, const float *embedded,
                          size_t stride, float *stream) {
    int width = layer->own_gate.num_outputs;
    multiply(bench->pool, &layer->own_gate, stream, bench->gated, bench->num_rows, OVERWRITE);
    for (size_t row = 0; row < (size_t)bench->num_rows; row++)
        for (int i = 0, count = width; count > 0; i += LANES, count -= LANES) {
            Vector gate = load_some(bench->gated + row * width + i, count, 0);
            gate = bench->decoder->has_gelu ? gelu(gate) : silu(gate);
            store_some(bench->gated + row * width + i, gate * load_some(embedded + row * stride + i, count, 0), count);
        }
    add_product(bench, &layer->own_down, bench->gated, layer->after_own_norm, stream);
}
