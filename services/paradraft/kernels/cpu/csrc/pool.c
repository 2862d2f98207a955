#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SPINS_PER_YIELD 256
#define MAX_NEIGHBOURS 8 /* whose tasks a helper takes over. Each is a cache miss that the caller awaits */
#define CREW_BITS 16

/* Each thread starts on its own run of tasks, which keeps its reads sequential. */
typedef struct {
    _Alignas(CACHE_LINE) atomic_int next_task;
    int end_task;
    _Alignas(CACHE_LINE) atomic_int is_in_loop; /* with one count for all, many threads would queue */
    pthread_t thread;
    Pool *pool, *alone;
} Worker;

struct Pool {
    _Alignas(CACHE_LINE) _Atomic uint64_t open_loop; /* its number and the size of its crew, or 0 */
    Task task;
    const void *job;
    uint64_t num_loops;
    _Alignas(CACHE_LINE) atomic_int wake_depth;
    int stopping, num_threads;
    pthread_mutex_t mutex;
    pthread_cond_t woken;
    _Alignas(CACHE_LINE) Seconds seconds;
    void *scratch;
    Worker workers[];
};

static void spin(unsigned *num_spins) {
    /* The thread that we wait for may need this very core. */
    if (++*num_spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Taking over the others' tasks means that a thread without a core holds up nobody. */
static void run_tasks(Pool *pool, int thread, int crew) {
    int num_owners = thread && crew > MAX_NEIGHBOURS ? MAX_NEIGHBOURS : crew;
    for (int offset = 0; offset < num_owners; offset++) {
        Worker *owner = &pool->workers[(thread + offset) % crew];
        for (int index; atomic_load_explicit(&owner->next_task, memory_order_relaxed) < owner->end_task &&
                        (index = atomic_fetch_add(&owner->next_task, 1)) < owner->end_task;)
            pool->task(pool->job, index, thread);
    }
}

static void help_while_awake(Pool *pool, int thread) {
    uint64_t last_loop = 0;
    unsigned num_spins = 0;
    while (atomic_load(&pool->wake_depth)) {
        uint64_t loop = atomic_load(&pool->open_loop);
        int crew = loop % (1 << CREW_BITS);
        if (thread >= crew || loop == last_loop) {
            spin(&num_spins);
            continue;
        }
        atomic_store(&pool->workers[thread].is_in_loop, 1);
        if (atomic_load(&pool->open_loop) == loop) run_tasks(pool, thread, crew); /* not closed since */
        atomic_store_explicit(&pool->workers[thread].is_in_loop, 0, memory_order_release);
        last_loop = loop;
        num_spins = 0;
    }
}

static void *helper_main(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (;;) {
        pthread_mutex_lock(&pool->mutex);
        while (!atomic_load(&pool->wake_depth) && !pool->stopping)
            pthread_cond_wait(&pool->woken, &pool->mutex);
        int stopping = pool->stopping;
        pthread_mutex_unlock(&pool->mutex);
        if (stopping) return NULL;
        help_while_awake(pool, (int)(worker - pool->workers));
    }
}

Pool *pool_create(int num_threads) {
    size_t size = sizeof(Pool) + num_threads * sizeof(Worker);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    void *scratch = aligned_alloc(CACHE_LINE, SCRATCH_BYTES);
    if (!pool || !scratch) {
        free(pool), free(scratch);
        return NULL;
    }
    memset(pool, 0, size);
    pool->scratch = scratch;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->woken, NULL);
    for (pool->num_threads = 1; pool->num_threads < num_threads; pool->num_threads++) {
        Worker *worker = &pool->workers[pool->num_threads];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, helper_main, worker)) {
            pool_destroy(pool);
            return NULL;
        }
    }
    for (int thread = 0; num_threads > 1 && thread < num_threads; thread++)
        if (!(pool->workers[thread].alone = pool_create(1))) {
            pool_destroy(pool);
            return NULL;
        }
    return pool;
}

void pool_destroy(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    atomic_store(&pool->wake_depth, 0);
    pool->stopping = 1;
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->woken);
    for (int thread = 1; thread < pool->num_threads; thread++)
        pthread_join(pool->workers[thread].thread, NULL);
    for (int thread = 0; thread < pool->num_threads; thread++)
        if (pool->workers[thread].alone) pool_destroy(pool->workers[thread].alone);
    free(pool->scratch);
    free(pool);
}

int pool_size(const Pool *pool) { return pool->num_threads; }

void *pool_scratch(Pool *pool) { return pool->scratch; }

Pool *pool_alone(Pool *pool, int thread) { return pool->workers[thread].alone ?: pool; }

Seconds *pool_seconds(Pool *pool) { return &pool->seconds; }

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

void pool_wake(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->wake_depth, 1);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->woken);
}

void pool_rest(Pool *pool) { atomic_fetch_sub(&pool->wake_depth, 1); }

void parallel_for(Pool *pool, int num_tasks, Task task, const void *job) {
    if (num_tasks <= 1 || pool->num_threads == 1) { /* so that such a pool's loops may nest */
        for (int index = 0; index < num_tasks; index++) task(job, index, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    int crew = num_tasks < pool->num_threads ? num_tasks : pool->num_threads;
    for (int64_t thread = 0; thread < crew; thread++) {
        Worker *worker = &pool->workers[thread];
        atomic_store_explicit(&worker->next_task, thread * num_tasks / crew, memory_order_relaxed);
        worker->end_task = (thread + 1) * num_tasks / crew;
    }
    atomic_store(&pool->open_loop, ++pool->num_loops << CREW_BITS | crew);
    run_tasks(pool, 0, crew);
    atomic_store(&pool->open_loop, 0);
    for (int thread = 1; thread < crew; thread++)
        for (unsigned num_spins = 0; atomic_load(&pool->workers[thread].is_in_loop);) spin(&num_spins);
}
