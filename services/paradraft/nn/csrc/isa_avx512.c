#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx512_kernels
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define LANES 16
#define TILE_ROWS 8
#define multiply_add _mm512_fmadd_ps
#define broadcast _mm512_set1_ps
#define multiply_pairs(a, b) (Integers) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define all_lanes(mask) (!_mm512_testn_epi32_mask((__m512i)(mask), (__m512i)(mask)))

#include "all_kernels.h"
#endif
