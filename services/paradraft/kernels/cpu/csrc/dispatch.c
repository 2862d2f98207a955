#include <string.h>

#include "kernels.h"

const Kernels *find_kernels(const char *instruction_set) {
#ifdef __x86_64__
    if (!strcmp(instruction_set, "avx512-vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vnni"))
        return &avx512_vnni_kernels;
    if (!strcmp(instruction_set, "avx512") && __builtin_cpu_supports("avx512bw"))
        return &avx512_kernels;
    if (!strcmp(instruction_set, "avx2") && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("fma"))
        return &avx2_kernels;
#endif
#ifdef __aarch64__
    if (!strcmp(instruction_set, "neon")) return &neon_kernels;
#endif
    return strcmp(instruction_set, "portable") ? NULL : &portable_kernels;
}
