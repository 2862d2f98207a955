#ifdef __x86_64__
#include "isa_avx512.h"

#define KERNELS avx512_kernels
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define add_pairs(a, b, c) ((Integers)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)) + (c))
#define multiply_bytes(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define with_sign_of(a, b)                                                \
    _mm512_mask_sub_epi8((__m512i)(a), _mm512_movepi8_mask((__m512i)(b)), \
                         _mm512_setzero_si512(), (__m512i)(a))

#include "all_kernels.h"
#endif
