/* A gated DeltaNet. StateUse in ../../backend.py says what a span does with its state and its log.
 *
 * Replayed rows take the very path of new ones, so no bit depends on when a row is settled.
 */
#pragma once

#include "norm.h"
#include "pass.h"
#include "tile.h"

#define UNIT_EPSILON 1e-6f /* under the root of a query's or a key's length */

typedef struct {
    int first_row; /* among the batch's */
    int first_step; /* among those that every span replays or adds */
} Stretch;

typedef struct {
    const Pass *pass;
    Stretch *stretches; /* of each span */
    /* [step], as wide as a log: queries, keys and values, and each head's strength and its decay */
    float *steps;
} Recurring;

INLINE int count_channels(const Recurrent *net) {
    return 2 * net->num_key_heads * net->key_dim + net->num_value_heads * net->value_dim;
}

INLINE size_t log_width(const Recurrent *net) { return count_channels(net) + 2 * net->num_value_heads; }

/* That of the head after the last is the log. */
INLINE float *matrix_of(const Recurrent *net, size_t state, size_t head) {
    return net->memory + state * net->state_floats +
           head * net->key_dim * round_up(net->value_dim, PANEL_WIDTH);
}

/* A span's history is its source's log, and then its own rows. NULL is a row before the text. */
INLINE const float *history_row(const Recurring *job, int index, int row) {
    const Pass *pass = job->pass;
    const Recurrent *net = &pass->layer->recurrent;
    const Span *span = &pass->batch->spans[index];
    int own = row - (net->kernel_size - 1 + span->num_replayed);
    if (own >= 0)
        return pass->projected + (size_t)(job->stretches[index].first_row + own) * pass->projected_width;
    if (span->source < 0) return NULL;
    return matrix_of(net, span->source, net->num_value_heads) + row * log_width(net);
}

INLINE void convolve(const Recurrent *net, const float *const *taps, int first, int end, float *step) {
    for (int column = first; column < end; column += LANES) {
        Vector sum = broadcast(0.f);
        for (int tap = 0; tap < net->kernel_size; tap++)
            if (taps[tap])
                sum = multiply_add(load_some(net->kernel + tap * count_channels(net) + column, end - column, 0),
                                   load_some(taps[tap] + column, end - column, 0), sum);
        store_some(step + column, silu(sum), end - column);
    }
}

INLINE void open_gates(const Recurrent *net, const float *inputs, float *gates) {
    for (int head = 0, count = net->num_value_heads; head < count; head++) {
        float size = inputs[count + head] + net->step_biases[head];
        float softplus = fmaxf(size, 0) + log1pf(expf(-fabsf(size)));
        gates[head] = sigmoid(inputs[head]);
        gates[count + head] = exponential(broadcast(net->decay_rates[head] * softplus))[0];
    }
}

INLINE int count_column_runs(const Recurrent *net) {
    return 2 * net->num_key_heads + net->num_value_heads + 1;
}

/* One head's columns of a span's steps, or the gates'. It then writes those of the target's log. */
KERNEL void prepare_steps(const void *argument, int task, int thread) {
    const Recurring *job = argument;
    const Recurrent *net = &job->pass->layer->recurrent;
    int index = task / count_column_runs(net), run = task % count_column_runs(net);
    const Span *span = &job->pass->batch->spans[index];
    int num_unit_heads = 2 * net->num_key_heads, num_steps = span->num_replayed + span->num_rows;
    int first = min(run, num_unit_heads) * net->key_dim + max(0, run - num_unit_heads) * net->value_dim;
    int is_gates = first == count_channels(net);
    int width = is_gates ? 2 * net->num_value_heads : run < num_unit_heads ? net->key_dim : net->value_dim;

    float *step = job->steps + job->stretches[index].first_step * log_width(net);
    for (int row = 0; row < num_steps; row++, step += log_width(net)) {
        const float *taps[net->kernel_size];
        for (int tap = 0; tap < net->kernel_size; tap++) taps[tap] = history_row(job, index, row + tap);
        if (is_gates) open_gates(net, taps[net->kernel_size - 1] + first, step + first);
        else convolve(net, taps, first, first + width, step);
        if (run < num_unit_heads) {
            float squares = sum_squares(step + first, width) + UNIT_EPSILON;
            rescale(step + first, 1 / sqrtf(squares * (run < net->num_key_heads ? width : 1)), step + first, width);
        }
    }

    float *log = matrix_of(net, span->target, net->num_value_heads) + first;
    for (int row = 0; row < net->kernel_size - 1 + span->num_unsettled; row++, log += log_width(net)) {
        const float *kept = history_row(job, index, num_steps - span->num_unsettled + row);
        if (kept) memmove(log, kept + first, width * sizeof(float));
        else memset(log, 0, width * sizeof(float));
    }
}

/* A panel of a matrix decays, learns the part of a value that the key fails to recall, and is then
 * asked the query. */
INLINE void update_panel(const Vector *before, Vector *after, const float *query, const float *key,
                         int key_dim, float strength, float decay, Vector values[2]) {
    Vector known[2] = {0}, recalled[2] = {0}, surprise[2];
    for (int i = 0; i < key_dim; i++)
        for (int half = 0; half < 2; half++)
            known[half] = multiply_add(before[2 * i + half], broadcast(key[i]), known[half]);
    for (int half = 0; half < 2; half++) surprise[half] = (values[half] - known[half] * decay) * strength;
    for (int i = 0; i < key_dim; i++)
        for (int half = 0; half < 2; half++) {
            Vector cell = multiply_add(surprise[half], broadcast(key[i]), before[2 * i + half] * decay);
            after[2 * i + half] = cell;
            recalled[half] = multiply_add(cell, broadcast(query[i]), recalled[half]);
        }
    values[0] = recalled[0], values[1] = recalled[1];
}

/* One value head of a span. A panel's columns depend on no others, and stay in the L1 cache. */
KERNEL void recall_head(const void *argument, int task, int thread) {
    const Recurring *job = argument;
    const Pass *pass = job->pass;
    const Recurrent *net = &pass->layer->recurrent;
    int num_heads = net->num_value_heads, key_dim = net->key_dim, value_dim = net->value_dim;
    int head = task % num_heads, num_keys = net->num_key_heads;
    const Span *span = &pass->batch->spans[task / num_heads];
    Stretch stretch = job->stretches[task / num_heads];
    int of_query = (net->cycles_key_heads ? head % num_keys : head / (num_heads / num_keys)) * key_dim;
    int of_value = 2 * num_keys * key_dim + head * value_dim, of_gates = count_channels(net) + head;
    int num_steps = span->num_replayed + span->num_rows, num_settled = num_steps - span->num_unsettled;
    size_t output_width = num_heads * value_dim;
    float *outputs = pass->mixed + stretch.first_row * output_width + head * value_dim;

    Vector scratch[2 * key_dim];
    for (int column = 0; column < value_dim; column += PANEL_WIDTH) {
        Vector *settled = (Vector *)(matrix_of(net, span->target, head) + column * key_dim);
        const Vector *panel = span->source < 0 ? memset(scratch, 0, sizeof scratch)
                                               : (void *)(matrix_of(net, span->source, head) + column * key_dim);
        if (!num_settled) memmove(settled, panel, sizeof scratch);
        const float *step = job->steps + stretch.first_step * log_width(net);
        for (int row = 0; row < num_steps; row++, step += log_width(net)) {
            Vector values[2], *next = row + 1 == num_settled ? settled : scratch;
            for (int half = 0, at = column; half < 2; half++, at += LANES)
                values[half] = load_some(step + of_value + at, value_dim - at, 0);
            update_panel(panel, next, step + of_query, step + of_query + num_keys * key_dim, key_dim,
                         step[of_gates], step[of_gates + num_heads], values);
            panel = next;
            for (int half = 0, at = column; row >= span->num_replayed && half < 2; half++, at += LANES)
                store_some(outputs + (row - span->num_replayed) * output_width + at, values[half], value_dim - at);
        }
    }

    for (size_t row = 0; row < (size_t)span->num_rows; row++) {
        float *output = outputs + row * output_width;
        const float *gate = pass->projected + (stretch.first_row + row) * pass->projected_width +
                            log_width(net) + head * value_dim;
        normalize(output, net->norm, output, value_dim, pass->decoder->norm_epsilon);
        for (int d = 0, count = value_dim; count > 0; d += LANES, count -= LANES)
            store_some(output + d, load_some(output + d, count, 0) * silu(load_some(gate + d, count, 0)), count);
    }
}

KERNEL void recur(Pool *pool, const Recurring *job) {
    const Recurrent *net = &job->pass->layer->recurrent;
    int num_spans = job->pass->batch->num_spans;
    parallel_for(pool, num_spans * count_column_runs(net), prepare_steps, job);
    parallel_for(pool, num_spans * net->num_value_heads, recall_head, job);
}
