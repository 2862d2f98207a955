/* Reads memory and does nothing else, in as many streams as a product does. */
#pragma once

#include "vector.h"

typedef struct {
    const char *data;
    size_t stream_bytes; /* of one thread */
} Reading;

KERNEL void read_share(const void *job, int task, int thread) {
    const Reading *reading = job;
    const char *share = reading->data + task * NUM_STREAMS * reading->stream_bytes;
    Bits seen = {0};
    for (size_t offset = 0; offset < reading->stream_bytes; offset += CACHE_LINE)
        UNROLLED for (int stream = 0; stream < NUM_STREAMS; stream++)
            seen |= (Bits)load(share + stream * reading->stream_bytes + offset);
    volatile Bits kept = seen; /* or the compiler would drop the loop */
    (void)kept;
}

KERNEL void read_memory(Pool *pool, const char *data, size_t num_bytes) {
    size_t num_lines = num_bytes / CACHE_LINE / NUM_STREAMS / pool_size(pool);
    parallel_for(pool, pool_size(pool), read_share, &(Reading){data, num_lines * CACHE_LINE});
}
