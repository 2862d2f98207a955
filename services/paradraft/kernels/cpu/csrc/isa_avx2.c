#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx2_kernels
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_ROWS 6 /* twelve sums, two weights, an input and a mask fill the registers */
#define multiply_add _mm256_fmadd_ps
#define broadcast _mm256_set1_ps
#define larger _mm256_max_ps
#define add_pairs(a, b, c) ((Integers)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)) + (c))
#define all_lanes(mask) (_mm256_movemask_ps((__m256)(mask)) == 0xff)
#define widen_halves(source) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(source)))
#define widen_bytes(source) (Integers) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(source)))
#define look_up(table, codes) \
    (Integers) _mm256_shuffle_epi8( \
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table))), (__m256i)(codes))

#define multiply_bytes(a, b) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define with_sign_of(a, b) _mm256_sign_epi8((__m256i)(a), (__m256i)(b))

#include "all_kernels.h"
#endif
