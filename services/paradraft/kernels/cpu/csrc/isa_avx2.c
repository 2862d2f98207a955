#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx2_kernels
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 6 /* twelve sums, two weights, an input and a mask fill the registers */
#define multiply_add _mm256_fmadd_ps
#define broadcast _mm256_set1_ps
#define add_pairs(a, b, c) ((Integers)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)) + (c))
#define all_lanes(mask) (_mm256_movemask_ps((__m256)(mask)) == 0xff)

#include "all_kernels.h"
#endif
