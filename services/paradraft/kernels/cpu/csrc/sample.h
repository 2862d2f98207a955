/* Drawing from whole rows of logits, with their cut-offs. The reference is in ../../reference. */
#pragma once

#include "gumbel.h"

typedef struct {
    const float *logits;
    const int32_t *token_ids;
    const Draw *draws;
    int32_t *columns; /* the result is either these or the probabilities */
    float *probabilities;
    int width, padded_width;
    float *scratch; /* [thread][2][padded_width] */
} Sampling;

/* A gap is how far a scaled logit lies below the largest. Gaps order as their bits do. */
INLINE float weight_within(const float *gaps, const float *weights, int count, int32_t gap_bits) {
    Vector total = broadcast(0.f);
    for (int i = 0; i < count; i += LANES)
        total += choose((Integers)load(gaps + i) <= gap_bits, load(weights + i), broadcast(0.f));
    return sum_of_lanes(total);
}

/* The smallest gap that takes in the needed weight, by bisection, which spares a sort. */
INLINE int32_t find_cutoff(const float *gaps, const float *weights, int count, float needed,
                           int32_t high) {
    for (int32_t low = 0; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (weight_within(gaps, weights, count, middle) >= needed) high = middle;
        else low = middle + 1;
    }
    return high;
}

/* Fills gaps, and returns the largest that every cut-off keeps. */
INLINE int32_t measure_gaps(const Sampling *sampling, int row, int likeliest, float *gaps,
                            float *weights) {
    Draw draw = sampling->draws[row];
    int width = sampling->width, count = sampling->padded_width;
    const float *logits = sampling->logits + (size_t)row * width;
    float peak = logits[likeliest];
    for (int i = 0; i < count; i += LANES)
        store(gaps + i, (peak - load_some(logits + i, width - i, -INFINITY)) / draw.temperature);

    int32_t cutoff = bits_of(draw.max_gap);
    if (draw.top_k > 0 && draw.top_k < width) {
        for (int i = 0; i < count; i++) weights[i] = 1;
        cutoff = find_cutoff(gaps, weights, count, draw.top_k, cutoff);
    }
    if (draw.top_p < 1) {
        for (int i = 0; i < count; i += LANES) store(weights + i, exponential(-load(gaps + i)));
        float needed = draw.top_p * weight_within(gaps, weights, count, cutoff);
        cutoff = find_cutoff(gaps, weights, count, needed, cutoff);
    }
    return cutoff;
}

KERNEL void sample_row(const void *job, int row, int thread) {
    const Sampling *sampling = job;
    Draw draw = sampling->draws[row];
    Logits logits = {(float *)sampling->logits + (size_t)row * sampling->width, sampling->width};
    int column = argmax(logits.values, logits.width);
    if (draw.temperature > 0) {
        float *gaps = sampling->scratch + (size_t)thread * 2 * sampling->padded_width;
        int32_t cutoff = bits_of(draw.max_gap);
        if (draw.top_k > 0 || draw.top_p < 1)
            cutoff = measure_gaps(sampling, row, column, gaps, gaps + sampling->padded_width);
        column = race(&logits, sampling->token_ids, draw, column, cutoff);
    }
    sampling->columns[row] = column;
}

KERNEL void weigh_row(const void *job, int row, int thread) {
    const Sampling *sampling = job;
    int width = sampling->width, count = sampling->padded_width;
    int likeliest = argmax(sampling->logits + (size_t)row * width, width);
    float *output = sampling->probabilities + (size_t)row * width;
    if (sampling->draws[row].temperature == 0) {
        for (int i = 0; i < width; i++) output[i] = i == likeliest;
        return;
    }

    float *gaps = sampling->scratch + (size_t)thread * 2 * count, *weights = gaps + count;
    int32_t cutoff = measure_gaps(sampling, row, likeliest, gaps, weights);
    for (int i = 0; i < count; i += LANES) store(weights + i, exponential(-load(gaps + i)));
    float total = weight_within(gaps, weights, count, cutoff);
    for (int i = 0; i < count; i += LANES) {
        Vector kept = choose((Integers)load(gaps + i) <= cutoff, load(weights + i), broadcast(0.f));
        store_some(output + i, kept / total, width - i);
    }
}

INLINE int for_each_row(Pool *pool, int num_rows, Task task, Sampling sampling) {
    sampling.padded_width = round_up(sampling.width, LANES);
    sampling.scratch = allocate_floats((size_t)pool_size(pool) * 2 * sampling.padded_width);
    if (!sampling.scratch) return -1;
    double began = now();
    parallel_for(pool, num_rows, task, &sampling);
    pool_seconds(pool)->sampling += now() - began;
    free(sampling.scratch);
    return 0;
}

KERNEL int sample(Pool *pool, const float *logits, int num_rows, int width,
                  const int32_t *token_ids, const Draw *draws, int32_t *columns) {
    Sampling sampling = {logits, token_ids, draws, .columns = columns, .width = width};
    return for_each_row(pool, num_rows, sample_row, sampling);
}

KERNEL int probabilities(Pool *pool, const float *logits, int num_rows, int width,
                         const Draw *draws, float *output) {
    Sampling sampling = {logits, NULL, draws, .probabilities = output, .width = width};
    return for_each_row(pool, num_rows, weigh_row, sampling);
}
