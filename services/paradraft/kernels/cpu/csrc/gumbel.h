/* Gumbel-max with keyed noise. Exact noise and logits are worked out only where they could win. */
#pragma once

#include "logits.h"

INLINE Bits scramble(Bits x) { /* MurmurHash3's finaliser */
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

INLINE Bits absorb(uint32_t state, Bits word) { /* one of its rounds */
    word *= 0xcc9e2d51;
    word = state ^ (word << 15 | word >> 17) * 0x1b873593;
    return (word << 13 | word >> 19) * 5 + 0xe6546b64;
}

INLINE Vector keyed_uniform(Bits token_ids, Draw draw) {
    uint32_t low = draw.noise_key, high = draw.noise_key >> 32;
    Bits mixed = draw.follows_vllm ? absorb(low, token_ids) : scramble(token_ids ^ low);
    Bits hash = scramble(mixed ^ high);
    return (__builtin_convertvector((Integers)(hash >> 1), Vector) + 0.5f) * 0x1p-31f;
}

/* -ln(-ln(1 - u)). Rare tokens win on tiny u, where 1 - u would round, so those take a series. */
INLINE Vector gumbel_noise(Vector uniform) {
    Vector series = uniform * (1 + uniform * (0.5f + uniform * (1.f / 3)));
    Vector direct = -logarithm(larger(1 - uniform, broadcast(0x1p-24f)));
    return -logarithm(choose(uniform < 0x1p-7f, series, direct));
}

/* The noise is below -ln u, and a float's bits, as a number, understate its logarithm. */
INLINE Vector noise_ceiling(Vector uniform) {
    Vector below_one = __builtin_convertvector(bits_of(1) - (Integers)uniform, Vector);
    return below_one * (0.6932f * 0x1p-23f) + 0.01f;
}

/* The first column with the largest noise less gap, of those whose gap is within the cut-off. */
KERNEL int race(const Logits *logits, const int32_t *token_ids, Draw draw, int likeliest,
                int32_t cutoff) {
    float peak = logits->values[likeliest];
    uint32_t favourite = token_ids ? token_ids[likeliest] : likeliest;
    float best = gumbel_noise(keyed_uniform((Bits){0} + favourite, draw))[0];
    int winner = likeliest;
    for (int i = 0; i < logits->width; i += LANES) {
        Bits ids = (Bits)count_from(i);
        if (token_ids) ids = (Bits)load_some(token_ids + i, logits->width - i, 0);
        Vector uniform = keyed_uniform(ids, draw);
        Vector least_gaps = (peak - ceilings(logits, i)) / draw.temperature;
        Integers cannot_win = noise_ceiling(uniform) - least_gaps < best;
        if (all_lanes(cannot_win | (least_gaps > draw.max_gap))) continue;

        Vector gaps = (peak - exact_logits(logits, i)) / draw.temperature;
        Vector scores = gumbel_noise(uniform) - gaps;
        for (int lane = 0; lane < LANES; lane++) {
            int leads = scores[lane] > best || (scores[lane] == best && i + lane < winner);
            if (leads && ((Integers)gaps)[lane] <= cutoff) best = scores[lane], winner = i + lane;
        }
    }
    return winner;
}
