#include "kernels.h"

#if BUILDS_NEON_DOT
#include "isa_neon.h"

#define KERNELS neon_dot_kernels
#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define add_quads(a, b, c) vdotq_s32(c, (int8x16_t)(a), (int8x16_t)(b))

#include "all_kernels.h"
#endif
