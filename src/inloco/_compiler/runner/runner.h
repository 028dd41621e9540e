/* The C interface of the native runner, and a host for it that uses POSIX threads.
 *
 * To run an artifact, copy its runner and its kernels to executable memory. In a copy of its table, fill in
 * the address of the instructions, the number of threads, the addresses of the kernels and the constants, and
 * the parameters. `inloco_set_sizes` then completes the table, which serves any number of runs, also at once.
 * `_artifact/instructions.py` defines the numbers below.
 */
#ifndef INLOCO_RUNNER_H
#define INLOCO_RUNNER_H

#include <pthread.h>
#include <stdalign.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum { INLOCO_THREAD_LIMIT = 256, INLOCO_STATUS_WORDS = 9 };
/* Words of the table. */
enum { INLOCO_INSTRUCTIONS = 5, INLOCO_THREADS = 6, INLOCO_SCRATCH_BYTES = 8, INLOCO_FIRST_ADDRESS = 12 };
/* Outcomes. */
enum { INLOCO_DONE, INLOCO_FAILED_CHECK, INLOCO_INTERRUPTED, INLOCO_FAILED_GUARD, INLOCO_OVERFLOW };

/* All that the runner needs of the system. Once it has started threads, it must last as long as the process. */
typedef struct inloco_host {
    int (*get_time)(struct timespec *time, int base);
    /* A new lock is free, and any thread may release a held one. A null lock means that there is no memory. */
    void *(*new_lock)(void);
    int (*acquire)(void *lock, int waits);
    void (*release)(void *lock);
    /* Gives -1 if it fails; the runner then makes do with fewer threads. */
    int (*start_thread)(void (*function)(void *), void *argument);
    /* Asked five times a second in a loop, if the run has a context. */
    int (*is_interrupted)(struct inloco_host *host, void *context);
    /* The runner's own. It starts as zeros. */
    alignas(128) int64_t pool[3 + INLOCO_THREAD_LIMIT][16];
} inloco_host;

/* The runner's entries of the same names, without "_entry". */
typedef int64_t inloco_set_sizes_entry(int64_t *table);
/* `arrays` are the arena, on a boundary of 64 bytes, then the inputs and the outputs; `count` covers them all.
 * If the artifact has counts, sizes that come from data, a last array gets them. Outputs then need room for
 * their upper bounds, and are packed at their real sizes.
 * After a failed check, `status` starts with its site and the index at which it failed. */
typedef int64_t inloco_run_entry(inloco_host *host, const int64_t *table, void *const *arrays, int64_t count,
                                 int64_t status[INLOCO_STATUS_WORDS], void *context);

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t freed;
    int is_held;
} inloco_lock;

static inline void *inloco_new_lock(void) {
    inloco_lock *lock = (inloco_lock *)calloc(1, sizeof *lock);
    if (lock) {
        pthread_mutex_init(&lock->mutex, NULL);
        pthread_cond_init(&lock->freed, NULL);
    }
    return lock;
}

static inline int inloco_acquire(void *pointer, int waits) {
    inloco_lock *lock = (inloco_lock *)pointer;
    pthread_mutex_lock(&lock->mutex);
    while (waits && lock->is_held) pthread_cond_wait(&lock->freed, &lock->mutex);
    int was_free = !lock->is_held;
    lock->is_held = 1;
    pthread_mutex_unlock(&lock->mutex);
    return was_free;
}

static inline void inloco_release(void *pointer) {
    inloco_lock *lock = (inloco_lock *)pointer;
    pthread_mutex_lock(&lock->mutex);
    lock->is_held = 0;
    pthread_cond_signal(&lock->freed);
    pthread_mutex_unlock(&lock->mutex);
}

static inline int inloco_start_thread(void (*function)(void *), void *argument) {
    pthread_t thread;
    /* The function never returns, so the type of its result does not matter. */
    if (pthread_create(&thread, NULL, (void *(*)(void *))(void (*)(void))function, argument)) return -1;
    pthread_detach(thread);
    return 0;
}

/* The context is an int, which another thread or a signal's handler sets. */
static inline int inloco_is_interrupted(inloco_host *host, void *context) {
    (void)host;
    return __atomic_load_n((int *)context, __ATOMIC_RELAXED);
}

#define INLOCO_POSIX_HOST \
    {timespec_get, inloco_new_lock, inloco_acquire, inloco_release, inloco_start_thread, inloco_is_interrupted, {{0}}}

#endif
