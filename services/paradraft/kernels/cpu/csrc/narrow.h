/* Arithmetic on fp16 and on bytes, for instruction sets that have not defined their own.
 *
 * A quad is the four bytes of a lane. add_quads(codes, inputs, partial) adds the products of codes
 * below 64 with signed inputs to partial sums, and finish_quads makes integers of those. With
 * HAS_SHORT_PARTIALS, each half of a lane has a partial sum of its own, which wraps at 16 bits.
 * add_signed_quads takes any signed codes, counts each as SIGNED_EXCESS too large, and adds to
 * integers.
 */
#pragma once

#include "vector.h"

#ifdef multiply_bytes /* unsigned times signed, in pairs that add up to 16 bits */
#define HAS_SHORT_PARTIALS 1
#define add_quads(a, b, c) (Integers)((ShortBits)multiply_bytes(a, b) + (ShortBits)(c))
#define finish_quads(partial) add_pairs(partial, (Shorts){0} + 1, 0)
#define add_signed_quads(a, b, c) \
    (finish_quads(multiply_bytes(with_sign_of(a, a), with_sign_of(b, a))) + (c))
#else
#define HAS_SHORT_PARTIALS 0
#define finish_quads(partial) (partial)
#endif

INLINE Shorts even_bytes(Integers quads) { return (Shorts)((ShortBits)quads << 8) >> 8; }
INLINE Shorts odd_bytes(Integers quads) { return (Shorts)quads >> 8; }

#ifndef add_quads
INLINE Integers add_quads(Integers codes, Integers inputs, Integers partial) {
    partial = add_pairs(even_bytes(codes), even_bytes(inputs), partial);
    return add_pairs(odd_bytes(codes), odd_bytes(inputs), partial);
}
#endif

#ifndef add_signed_quads
#define add_signed_quads add_quads
#endif

#ifndef SIGNED_EXCESS
#define SIGNED_EXCESS 0
#endif

#ifndef look_up
/* Replaces each byte with that entry of a table of 16. */
INLINE Integers look_up(const int8_t *table, Integers codes) {
    int8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++) bytes[i] = table[bytes[i]];
    return (Integers)load(bytes);
}
#endif

#ifndef widen_bytes
INLINE Integers widen_bytes(const int8_t *source) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, Integers);
}
#endif

#ifndef widen_halves
INLINE Vector widen_halves(const void *source) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    Halves halves;
    memcpy(&halves, source, sizeof halves);
    Integers bits = __builtin_convertvector(halves, Integers), size = bits & 0x7fff;
    Integers normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7c00) & 0x7f800000);
    Vector tiny = __builtin_convertvector(size, Vector) * 0x1p-24f;
    return (Vector)((Bits)choose(size < 0x400, tiny, (Vector)normal) | (Bits)(bits ^ size) << 16);
}
#endif

/* The nearest fp16s, in the low bits. What is too large gives the largest, unless it is infinite. */
INLINE Bits round_to_halves(Vector values) {
    Integers size = (Integers)values & INT32_MAX;
    Integers normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Integers tiny = (Integers)((Vector)size + 0.5f) - bits_of(0.5f);
    Integers largest = 0x7bff + ((size >= bits_of(INFINITY)) & 1) + ((size > bits_of(INFINITY)) & 0x200);
    Vector half = choose(size < bits_of(0x1p-14f), (Vector)tiny, (Vector)normal);
    half = choose(size > bits_of(65504.f), (Vector)largest, half);
    return (Bits)half | ((Bits)values ^ (Bits)size) >> 16;
}
