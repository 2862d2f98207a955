/* A layer's MLP and its experts. */
#pragma once

#include "linear.h"
#include "norm.h"

#define NOT_CHOSEN -1.f

/* Consecutive rows, and room to work on as many. */
typedef struct {
    Pool *pool;
    const Decoder *decoder;
    int num_rows;
    float *normed, *change, *mixture, *inputs, *outputs; /* as wide as the stream */
    float *gated, *shares;                               /* of the decoder's max_width */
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

/* Fills gated, which the MLP's last matrix reads. */
INLINE void open_mlp(const Workbench *bench, const Mlp *mlp, const float *input, int num_rows) {
    Finish gating = bench->decoder->has_gelu ? TIMES_GELU : TIMES_SILU;
    multiply(bench->pool, &mlp->gate, input, bench->gated, num_rows, OVERWRITE);
    multiply(bench->pool, &mlp->up, input, bench->gated, num_rows, gating);
}

typedef struct {
    const Experts *experts;
    float *shares;
} Routing;

/* Turns a row's scores into the experts' shares. Of equal scores the first wins. */
KERNEL void choose_experts(const void *job, int row, int thread) {
    const Experts *experts = ((const Routing *)job)->experts;
    int count = experts->router.num_outputs;
    float *shares = ((const Routing *)job)->shares + (size_t)row * count, scores[count], total = 0;
    memcpy(scores, shares, sizeof scores);
    float peak = scores[argmax(scores, count)];
    for (int expert = 0; expert < count; expert++) {
        if (!experts->renormalises) total += expf(scores[expert] - peak);
        shares[expert] = NOT_CHOSEN;
    }
    for (int choice = 0; choice < experts->num_chosen; choice++) {
        int expert = argmax(scores, count);
        shares[expert] = expf(scores[expert] - peak);
        if (experts->renormalises) total += shares[expert];
        scores[expert] = -INFINITY;
    }
    for (int expert = 0; expert < count; expert++)
        if (shares[expert] != NOT_CHOSEN) shares[expert] /= total;
}

/* Fills mixture. Each expert runs once, on the rows that chose it, and a row adds them in order. */
KERNEL void run_experts(const Workbench *bench, const Experts *experts, const float *input) {
    size_t width = bench->decoder->hidden_size, count = experts->router.num_outputs;
    size_t num_rows = bench->num_rows;
    memset(bench->mixture, 0, num_rows * width * sizeof(float));
    for (size_t expert = 0; expert < count; expert++) {
        const float *shares = bench->shares + expert;
        size_t num_own = 0;
        for (size_t row = 0; row < num_rows; row++)
            if (shares[row * count] != NOT_CHOSEN)
                memcpy(bench->inputs + num_own++ * width, input + row * width, width * sizeof(float));
        if (!num_own) continue;
        open_mlp(bench, &experts->each[expert], bench->inputs, num_own);
        multiply(bench->pool, &experts->each[expert].down, bench->gated, bench->outputs, num_own, OVERWRITE);
        float scale = experts->scales ? experts->scales[expert] : 1;
        for (size_t row = 0, own = 0; row < num_rows; row++)
            if (shares[row * count] != NOT_CHOSEN)
                add_scaled(bench->outputs + own++ * width, shares[row * count] * scale,
                           bench->mixture + row * width, width);
    }
}

/* Fills change, from the MLP that stands beside experts. */
INLINE void run_shared_mlp(const Workbench *bench, const Layer *layer) {
    size_t width = bench->decoder->hidden_size, num_rows = bench->num_rows;
    open_mlp(bench, &layer->mlp, bench->normed, num_rows);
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
        open_mlp(bench, &layer->mlp, bench->normed, bench->num_rows);
        add_product(bench, &layer->mlp.down, bench->gated, layer->after_mlp_norm, stream);
        return;
    }
    if (layer->mlp.gate.weights) run_shared_mlp(bench, layer);
    if (experts->router_norm) norm_rows(bench, stream, experts->router_norm, bench->normed);
    multiply(bench->pool, &experts->router, bench->normed, bench->shares, bench->num_rows, OVERWRITE);
    parallel_for(bench->pool, bench->num_rows, choose_experts, &(Routing){experts, bench->shares});
    if (experts->input_norm) norm_rows(bench, stream, experts->input_norm, bench->normed);
    run_experts(bench, experts, bench->normed);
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
