/* Gumbel-max sampling with keyed noise. ../torch_sampling.py says the same in a few lines. */
#pragma once

#include "vector.h"

typedef struct {
    const float *logits;
    const int32_t *token_ids;
    const Draw *draws;
    int32_t *columns; /* the result is either these or the probabilities */
    float *probabilities;
    int width, padded_width;
    float *scratch; /* [thread][2][padded_width] */
} Sampling;

/* The first of the largest values. */
INLINE int argmax(const float *values, int count) {
    Vector best = broadcast(-INFINITY);
    Integers columns = {0};
    for (int i = 0; i < count; i += LANES) {
        Vector value = load_some(values + i, count - i, -INFINITY);
        Integers better = value > best;
        best = choose(better, value, best);
        columns = (better & count_from(i)) | (~better & columns);
    }
    float peak = max_of_lanes(best);
    int column = count - 1;
    for (int lane = 0; lane < LANES; lane++)
        if (best[lane] == peak) column = min(column, columns[lane]);
    return column;
}

INLINE Bits scramble(Bits x) { /* MurmurHash3's finaliser */
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

INLINE Vector gumbel_noise(Bits token_ids, uint64_t key) {
    Bits hash = scramble(scramble(token_ids ^ (uint32_t)key) ^ (uint32_t)(key >> 32));
    Vector uniform = (__builtin_convertvector((Integers)(hash >> 1), Vector) + 0.5f) * 0x1p-31f;
    /* -ln(1 - u). Rare tokens win on tiny u, where 1 - u would round, so those take a series. */
    Vector series = uniform * (1 + uniform * (0.5f + uniform * (1.f / 3)));
    Vector direct = -logarithm(larger(1 - uniform, broadcast(0x1p-24f)));
    return -logarithm(choose(uniform < 0x1p-7f, series, direct));
}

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

    int32_t cutoff = ((Integers)broadcast(draw.max_gap))[0];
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
    int width = sampling->width, count = sampling->padded_width;
    sampling->columns[row] = argmax(sampling->logits + (size_t)row * width, width);
    if (draw.temperature == 0) return;

    float *gaps = sampling->scratch + (size_t)thread * 2 * count, *scores = gaps + count;
    int32_t cutoff = measure_gaps(sampling, row, sampling->columns[row], gaps, scores);
    for (int i = 0; i < count; i += LANES) {
        Bits token_ids = (Bits)count_from(i);
        if (sampling->token_ids) token_ids = (Bits)load_some(sampling->token_ids + i, width - i, 0);
        Vector gap = load(gaps + i), score = gumbel_noise(token_ids, draw.noise_key) - gap;
        store(scores + i, choose((Integers)gap <= cutoff, score, broadcast(-INFINITY)));
    }
    sampling->columns[row] = argmax(scores, width);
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
    parallel_for(pool, num_rows, task, &sampling);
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
