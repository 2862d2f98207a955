#ifdef __x86_64__
#include "isa_avx512.h"

#define KERNELS avx512_kernels
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define add_pairs(a, b, c) ((Integers)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)) + (c))

#include "all_kernels.h"
#endif
