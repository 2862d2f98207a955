/* What AVX-512 is with and without VNNI. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 8
#define multiply_add _mm512_fmadd_ps
#define broadcast _mm512_set1_ps
#define larger _mm512_max_ps
#define all_lanes(mask) (!_mm512_testn_epi32_mask((__m512i)(mask), (__m512i)(mask)))
#define widen_halves(source) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(source)))
#define widen_bytes(source) (Integers) _mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(source)))
#define look_up(table, codes) \
    (Integers) _mm512_shuffle_epi8( \
        _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)(table))), (__m512i)(codes))
