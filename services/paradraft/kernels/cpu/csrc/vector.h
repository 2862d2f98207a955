/* Vectors of LANES floats, and the arithmetic that the compiler's vector extension lacks. */
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 8")

/* Or the compiler would reorder a long integer sum, and keep its terms on the stack. */
#ifdef __x86_64__
#define KEEP_IN_REGISTER(vector) __asm__("" : : "v"(vector))
#else
#define KEEP_IN_REGISTER(vector)
#endif

#define ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t ShortBits __attribute__((vector_size(4 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }

INLINE float *allocate_floats(size_t count) { return aligned_alloc(64, (count / 16 + 1) * 64); }

INLINE Vector load(const void *source) {
    Vector value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(float *target, Vector value) { memcpy(target, &value, sizeof value); }

/* For the end of a row: only `count` lanes exist, and the rest read as `filler`. */
INLINE Vector load_some(const void *source, int count, float filler) {
    if (count >= LANES) return load(source);
    Vector value = broadcast(filler);
    if (count > 0) memcpy(&value, source, count * sizeof(float));
    return value;
}

INLINE void store_some(float *target, Vector value, int count) {
    if (count >= LANES) store(target, value);
    else if (count > 0) memcpy(target, &value, count * sizeof(float));
}

INLINE Vector broadcast_word(const void *source) {
    float word;
    memcpy(&word, source, sizeof word);
    return broadcast(word);
}

INLINE int32_t bits_of(float value) { return ((Integers)broadcast(value))[0]; }

INLINE Integers count_from(int first) {
    Integers numbers = {0};
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers + first;
}

INLINE Vector choose(Integers mask, Vector yes, Vector no) {
    return (Vector)((mask & (Integers)yes) | (~mask & (Integers)no));
}

#ifndef larger
INLINE Vector larger(Vector a, Vector b) { return choose(a > b, a, b); }
#endif

INLINE float sum_of_lanes(Vector value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

INLINE float max_of_lanes(Vector value) {
    float largest = value[0];
    for (int lane = 1; lane < LANES; lane++)
        if (value[lane] > largest) largest = value[lane];
    return largest;
}

/* The largest magnitude, and never 0. They are compared as integers, so that a NaN wins. */
INLINE float largest_size(const float *values, int count) {
    int32_t largest = bits_of(0x1p-64f), bits;
    for (int i = 0; i < count; i++) memcpy(&bits, values + i, sizeof bits), largest = max(largest, bits & INT32_MAX);
    return broadcast_word(&largest)[0];
}

/* The first of the largest values. */
INLINE int argmax(const float *values, int count) {
    Vector best = broadcast(-INFINITY);
    for (int i = 0; i < count; i += LANES)
        best = larger(load_some(values + i, count - i, -INFINITY), best);
    float peak = max_of_lanes(best);
    int column = 0;
    while (column + LANES < count && all_lanes(load(values + column) != peak)) column += LANES;
    while (column < count && values[column] != peak) column++;
    return column < count ? column : 0; /* when none is a number */
}

/* For x <= 0. Exactly zero below -60, which keeps slow denormals out of later products. */
INLINE void exponentiate(Vector *x, const int count) { /* side by side, since each is a long chain */
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Vector shifted[8], rest[8], series[8];
    UNROLLED for (int i = 0; i < count; i++) {
        shifted[i] = multiply_add(x[i], broadcast(1.44269504f), broadcast(ROUNDER));
        rest[i] = multiply_add(shifted[i] - ROUNDER, broadcast(-0.693359375f), x[i]); /* ln 2, in two parts */
        rest[i] = multiply_add(shifted[i] - ROUNDER, broadcast(2.12194440e-4f), rest[i]);
        series[i] = broadcast(1.f / 5040);
    }
    UNROLLED for (int term = 0; term < 7; term++)
        UNROLLED for (int i = 0; i < count; i++) {
            series[i] = multiply_add(series[i], rest[i], broadcast(taylor[term]));
            if (count > 1) KEEP_IN_REGISTER(series[i]);
        }
    UNROLLED for (int i = 0; i < count; i++)
        x[i] = choose(x[i] < -60.f, broadcast(0.f), (Vector)((Bits)series[i] + ((Bits)shifted[i] << 23)));
}

INLINE Vector exponential(Vector x) {
    exponentiate(&x, 1);
    return x;
}

/* For positive x = m * 2^e with m around 1: ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE Vector logarithm(Vector x) {
    const int32_t root_of_half = 0x3f3504f3;
    Integers power = ((Integers)x - root_of_half) >> 23;
    Vector mantissa = (Vector)((Bits)x - ((Bits)power << 23));
    Vector ratio = (mantissa - 1) / (mantissa + 1), series = broadcast(2.f / 9);
    for (int odd = 7; odd > 0; odd -= 2)
        series = multiply_add(series, ratio * ratio, broadcast(2.f / odd));
    return multiply_add(__builtin_convertvector(power, Vector), broadcast(0.693147181f),
                        series * ratio);
}

INLINE Vector times_sigmoid(Vector x, Vector opening) {
    Integers negative = opening < 0.f;
    Vector decay = exponential(choose(negative, opening, -opening));
    return choose(negative, x * decay, x) / (decay + 1);
}

INLINE float sigmoid(float x) { return times_sigmoid(broadcast(1.f), broadcast(x))[0]; }

INLINE Vector silu(Vector x) { return times_sigmoid(x, x); }

/* For these two, 1 + tanh(x) is twice the sigmoid of 2x. */
INLINE Vector gelu(Vector x) { return times_sigmoid(x, (x + x * x * x * 0.044715f) * 1.59576912f); }

INLINE Vector soft_cap(Vector x, float cap) {
    return times_sigmoid(broadcast(2 * cap), x * (2 / cap)) - cap;
}
