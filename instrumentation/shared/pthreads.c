/* How POSIX threads synchronise, and when memory may pass from one thread to another. */
#define _GNU_SOURCE
#include "next.h"
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>

struct start {
    void *(*function)(void *), *argument;
    int is_ignored;
};

static void *run_thread(void *pointer) {
    const struct start start = *(struct start *)pointer;
    if (start.is_ignored) begin_ignoring();
    else start_log();
    acquire(pointer);
    free(pointer);
    return start.function(start.argument);
}

/* A thread that Farside or MPI starts is ignored for good. */
EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) {
    if (!is_checked) return NEXT(pthread_create)(thread, attributes, function, argument);
    struct start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (struct start){function, argument, is_ignoring()};
    if (!start->is_ignored) note_second_thread();
    release(start);
    const int error = NEXT(pthread_create)(thread, attributes, run_thread, start);
    if (error) free(start);
    return error;
}

#define ACQUIRES(name, object, parameters, arguments) \
    EXPORTED int name parameters { \
        const int result = NEXT(name) arguments; \
        if (result == 0 || result == EOWNERDEAD) acquire((const volatile void *)(object)); \
        return result; \
    }

#define RELEASES(name, Object) \
    EXPORTED int name(Object *object) { return release(object), NEXT(name)(object); }

#define TIME const struct timespec *time

ACQUIRES(pthread_join, thread, (pthread_t thread, void **value), (thread, value))
ACQUIRES(pthread_tryjoin_np, thread, (pthread_t thread, void **value), (thread, value))
ACQUIRES(pthread_timedjoin_np, thread, (pthread_t thread, void **value, TIME), (thread, value, time))

#define LOCKS(name, Lock) ACQUIRES(name, lock, (Lock *lock), (lock))
#define LOCKS_IN_TIME(timed, on_clock, Lock) \
    ACQUIRES(timed, lock, (Lock *lock, TIME), (lock, time)) \
    ACQUIRES(on_clock, lock, (Lock *lock, clockid_t clock, TIME), (lock, clock, time))

LOCKS(pthread_mutex_lock, pthread_mutex_t) LOCKS(pthread_mutex_trylock, pthread_mutex_t)
LOCKS_IN_TIME(pthread_mutex_timedlock, pthread_mutex_clocklock, pthread_mutex_t)
RELEASES(pthread_mutex_unlock, pthread_mutex_t)

LOCKS(pthread_rwlock_rdlock, pthread_rwlock_t) LOCKS(pthread_rwlock_tryrdlock, pthread_rwlock_t)
LOCKS(pthread_rwlock_wrlock, pthread_rwlock_t) LOCKS(pthread_rwlock_trywrlock, pthread_rwlock_t)
LOCKS_IN_TIME(pthread_rwlock_timedrdlock, pthread_rwlock_clockrdlock, pthread_rwlock_t)
LOCKS_IN_TIME(pthread_rwlock_timedwrlock, pthread_rwlock_clockwrlock, pthread_rwlock_t)
RELEASES(pthread_rwlock_unlock, pthread_rwlock_t)

LOCKS(pthread_spin_lock, pthread_spinlock_t) LOCKS(pthread_spin_trylock, pthread_spinlock_t)
RELEASES(pthread_spin_unlock, pthread_spinlock_t)

LOCKS(sem_wait, sem_t) LOCKS(sem_trywait, sem_t) LOCKS_IN_TIME(sem_timedwait, sem_clockwait, sem_t)
RELEASES(sem_post, sem_t)

/* A wait unlocks its mutex and locks it again. The C library also has an older form of two of these. */
#define WAITS(name, parameters, arguments) \
    EXPORTED int name parameters { \
        release(mutex); \
        const int result = NEXT_OF(__typeof__(name), #name, "GLIBC_2.3.2") arguments; \
        return acquire(mutex), result; \
    }

WAITS(pthread_cond_wait, (pthread_cond_t *condition, pthread_mutex_t *mutex), (condition, mutex))
WAITS(pthread_cond_timedwait, (pthread_cond_t *condition, pthread_mutex_t *mutex, TIME), (condition, mutex, time))
WAITS(pthread_cond_clockwait, (pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock, TIME), (condition, mutex, clock, time))

/* The second wait keeps a fast thread's next release from reaching a slow thread's acquire. */
EXPORTED int pthread_barrier_wait(pthread_barrier_t *barrier) {
    if (is_checked) release(barrier), NEXT(pthread_barrier_wait)(barrier), acquire(barrier);
    return NEXT(pthread_barrier_wait)(barrier);
}

/* Records of memory that has been freed since must not be held against its next user. */
static void note_block(void *block) {
    if (block && has_threads()) note_free((uintptr_t)block, malloc_usable_size(block));
}

EXPORTED void free(void *block) {
    /* Looking the function up may free something. That block is leaked. */
    static __thread volatile int is_looking __attribute__((tls_model("initial-exec")));
    static void (*_Atomic next)(void *);
    if (!next && !is_looking) is_looking = 1, next = NEXT(free);
    note_block(block);
    if (next) next(block);
}

EXPORTED void *realloc(void *block, size_t len) { return note_block(block), NEXT(realloc)(block, len); }

EXPORTED int munmap(void *address, size_t len) {
    if (has_threads()) note_free((uintptr_t)address, len);
    return NEXT(munmap)(address, len);
}
