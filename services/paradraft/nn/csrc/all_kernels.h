/* The kernels are written once. Each isa_*.c sets the vector width and includes them from here. */
#include "decoder.h"
#include "sample.h"

const Kernels KERNELS = {LANES, linear, rms_norm, forward, store_context, sample, probabilities};
