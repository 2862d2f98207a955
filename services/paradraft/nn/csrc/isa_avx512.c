#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx512_kernels
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define TILE_ROWS 8
#define multiply_add _mm512_fmadd_ps
#define broadcast _mm512_set1_ps

#include "all_kernels.h"
#endif
