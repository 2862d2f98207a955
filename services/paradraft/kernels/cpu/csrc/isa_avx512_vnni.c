#ifdef __x86_64__
#include "isa_avx512.h"

#define KERNELS avx512_vnni_kernels
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define add_pairs(a, b, c) (Integers) _mm512_dpwssd_epi32((__m512i)(c), (__m512i)(a), (__m512i)(b))

#include "all_kernels.h"
#endif
