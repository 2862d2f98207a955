#include <string.h>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

static int has_f16c(void) { /* which clang's __builtin_cpu_supports does not know */
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

#if BUILDS_NEON_DOT && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#define HAS_DOT_PRODUCTS (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#else
#define HAS_DOT_PRODUCTS 1
#endif

const Kernels *find_kernels(const char *instruction_set) {
#ifdef __x86_64__
    if (!strcmp(instruction_set, "avx512-vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vnni"))
        return &avx512_vnni_kernels;
    if (!strcmp(instruction_set, "avx512") && __builtin_cpu_supports("avx512bw"))
        return &avx512_kernels;
    if (!strcmp(instruction_set, "avx2") && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("fma") && has_f16c())
        return &avx2_kernels;
#endif
#if BUILDS_NEON_DOT
    if (!strcmp(instruction_set, "neon-dot") && HAS_DOT_PRODUCTS) return &neon_dot_kernels;
#endif
#ifdef __aarch64__
    if (!strcmp(instruction_set, "neon")) return &neon_kernels;
#endif
    return strcmp(instruction_set, "portable") ? NULL : &portable_kernels;
}
