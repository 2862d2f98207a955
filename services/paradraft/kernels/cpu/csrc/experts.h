/* Experts. Each runs once, on the rows that chose it, and a row adds its own in their order. */
#pragma once

#include "linear.h"
#include "norm.h"

#define NOT_CHOSEN -1.f
#define SMALL_MATRIX (1 << 23) /* of so few weights that threads would spend much time meeting */

/* An expert's choices, which lie together. */
typedef struct {
    int expert, first, count;
} Duty;

typedef struct {
    int row;
    float share;
} Choice;

typedef struct {
    const Experts *experts;
    const float *input;
    Finish gating;
    float *shares; /* [row][expert], which begin as the router's scores */
    Duty *duties;
    Choice *choices;
    float *rows;  /* [choice]: the input, and then the output */
    float *gated; /* [choice] */
    float *mixture; /* [row] */
    Pool *pool;
    int num_choices;
    int is_by_thread; /* each duty has a thread, rather than all of them in turn */
} Mixing;

/* Fills gated, which the MLP's last matrix reads. */
INLINE void open_mlp(Pool *pool, const Mlp *mlp, Finish gating, const float *input, float *gated,
                     int num_rows) {
    multiply(pool, &mlp->gate, input, gated, num_rows, OVERWRITE);
    multiply(pool, &mlp->up, input, gated, num_rows, gating);
}

/* Turns a row's scores into the experts' shares. Of equal scores the first wins. */
KERNEL void choose_experts(const void *job, int row, int thread) {
    const Experts *experts = ((const Mixing *)job)->experts;
    int count = experts->router.num_outputs;
    float *shares = ((const Mixing *)job)->shares + (size_t)row * count, scores[count], total = 0;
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

/* Gives their number. */
INLINE int list_duties(const Mixing *mixing, size_t num_rows) {
    const Experts *experts = mixing->experts;
    int num_duties = 0, end = 0, count = experts->router.num_outputs;
    for (int expert = 0, first = 0; expert < count; expert++, first = end) {
        float scale = experts->scales ? experts->scales[expert] : 1;
        for (size_t row = 0; row < num_rows; row++) {
            float share = mixing->shares[row * count + expert];
            if (share != NOT_CHOSEN) mixing->choices[end++] = (Choice){row, share * scale};
        }
        if (end > first) mixing->duties[num_duties++] = (Duty){expert, first, end - first};
    }
    return num_duties;
}

KERNEL void do_duty(const void *job, int task, int thread) {
    const Mixing *mixing = job;
    Duty duty = mixing->duties[task];
    const Mlp *mlp = &mixing->experts->each[duty.expert];
    Pool *pool = mixing->is_by_thread ? pool_alone(mixing->pool, thread) : mixing->pool;
    size_t width = mlp->gate.num_inputs;
    float *rows = mixing->rows + duty.first * width;
    float *gated = mixing->gated + (size_t)duty.first * mlp->gate.num_outputs;
    for (int i = 0; i < duty.count; i++)
        memcpy(rows + i * width, mixing->input + mixing->choices[duty.first + i].row * width,
               width * sizeof(float));
    open_mlp(pool, mlp, mixing->gating, rows, gated, duty.count);
    multiply(pool, &mlp->down, gated, rows, duty.count, OVERWRITE);
}

KERNEL void add_choices(const void *job, int row, int thread) {
    const Mixing *mixing = job;
    size_t width = mixing->experts->each->gate.num_inputs;
    float *sum = memset(mixing->mixture + row * width, 0, width * sizeof(float));
    for (int i = 0; i < mixing->num_choices; i++)
        if (mixing->choices[i].row == row) add_scaled(mixing->rows + i * width, mixing->choices[i].share, sum, width);
}

KERNEL void mix_experts(Mixing mixing, int num_rows, float *mixture) {
    const Matrix *gate = &mixing.experts->each->gate;
    size_t width = gate->num_inputs;
    parallel_for(mixing.pool, num_rows, choose_experts, &mixing);
    int num_duties = list_duties(&mixing, num_rows);
    int is_even = 3 * num_duties >= 2 * round_up(num_duties, pool_size(mixing.pool));
    mixing.is_by_thread = is_even && width * gate->num_outputs <= SMALL_MATRIX;
    if (mixing.is_by_thread) parallel_for(mixing.pool, num_duties, do_duty, &mixing);
    else for (int duty = 0; duty < num_duties; duty++) do_duty(&mixing, duty, 0);

    Duty last = mixing.duties[num_duties - 1];
    mixing.num_choices = last.first + last.count, mixing.mixture = mixture;
    parallel_for(mixing.pool, num_rows, add_choices, &mixing);
}
