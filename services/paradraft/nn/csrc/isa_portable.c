#define KERNELS portable_kernels
#define TARGET
#define LANES 4
#define TILE_ROWS 4
#define multiply_add(a, b, c) ((a) * (b) + (c))
#define broadcast(x) ((Vector){x, x, x, x})

#include "all_kernels.h"
