#ifdef __aarch64__
#include "isa_neon.h"

#define KERNELS neon_kernels
#define TARGET

#include "all_kernels.h"
#endif
