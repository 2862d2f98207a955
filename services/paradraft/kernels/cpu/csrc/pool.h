/* Threads that spin between pool_wake and pool_rest, and sleep otherwise.
 *
 * A step is hundreds of loops of some tens of microseconds, too short to sleep between. Outside a
 * step the cores belong to the other worker. One thread at a time may use a pool.
 */
#pragma once

#define CACHE_LINE 64
#define TASKS_PER_THREAD 4 /* that a loop should have at least, so that they end together */
#define SCRATCH_BYTES (4 * 1024 * 1024)

/* Running totals of the kernels' time. The decoder's includes its attention. */
typedef struct {
    double decoder, attention, linear, sampling;
} Seconds;

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int index, int thread);

Pool *pool_create(int num_threads); /* counting the caller; NULL on failure */
void pool_destroy(Pool *);
int pool_size(const Pool *);
void *pool_scratch(Pool *);
Pool *pool_alone(Pool *, int thread); /* of only that thread, for loops within one of its tasks */
Seconds *pool_seconds(Pool *);
double now(void);

/* These nest. While the pool rests, the caller runs every task itself. */
void pool_wake(Pool *);
void pool_rest(Pool *);

void parallel_for(Pool *, int num_tasks, Task task, const void *job);
