/* The kernels are written once. Each isa_*.c includes them from here, after it has defined:
 *
 *   LANES, TILE_ROWS       floats in a vector, and rows whose sums fit the registers
 *   broadcast(x)           a vector of one float
 *   multiply_add(a, b, c)  a * b + c
 *   add_pairs(a, b, c)     in each lane, c plus the products of its two 16-bit integers
 *   all_lanes(mask)        whether a comparison held in every lane
 *
 * It may also define quicker forms of `larger` and of what is in narrow.h.
 */
#include "bandwidth.h"
#include "chain.h"
#include "head.h"

const Kernels KERNELS = {LANES,  linear, rms_norm,      forward,     store_context,
                         sample, draw,   probabilities, draft_chain, read_memory};
