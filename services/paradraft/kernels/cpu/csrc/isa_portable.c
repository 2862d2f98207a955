#define KERNELS portable_kernels
#define TARGET
#define LANES 4
#define TILE_ROWS 4
#define multiply_add(a, b, c) ((a) * (b) + (c))
#define broadcast(x) ((Vector){x, x, x, x})
#define all_lanes(mask) ((mask)[0] & (mask)[1] & (mask)[2] & (mask)[3])

#ifdef __SSE2__ /* which has no multiplication of 32-bit lanes */
#include <emmintrin.h>
#define add_pairs(a, b, c) ((Integers)_mm_madd_epi16((__m128i)(a), (__m128i)(b)) + (c))
#else
#define LOW(x) ((Integers)((Bits)(x) << 16) >> 16)
#define HIGH(x) ((Integers)(x) >> 16)
#define add_pairs(a, b, c) (LOW(a) * LOW(b) + HIGH(a) * HIGH(b) + (c))
#endif

#include "all_kernels.h"
