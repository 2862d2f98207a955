/* What AVX-512 is with and without VNNI. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 8
#define multiply_add _mm512_fmadd_ps
#define broadcast _mm512_set1_ps
#define all_lanes(mask) (!_mm512_testn_epi32_mask((__m512i)(mask), (__m512i)(mask)))
