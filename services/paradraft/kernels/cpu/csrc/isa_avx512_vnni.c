#ifdef __x86_64__
#include "isa_avx512.h"

#define KERNELS avx512_vnni_kernels
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define add_pairs(a, b, c) (Integers) _mm512_dpwssd_epi32((__m512i)(c), (__m512i)(a), (__m512i)(b))
#define add_quads(a, b, c) (Integers) _mm512_dpbusd_epi32((__m512i)(c), (__m512i)(a), (__m512i)(b))
#define add_signed_quads(a, b, c) add_quads((Bits)(a) ^ 0x80808080, b, c) /* it takes no others */
#define SIGNED_EXCESS 128

#include "all_kernels.h"
#endif
