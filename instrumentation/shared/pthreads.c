/* How POSIX threads synchronise, and when memory may pass from one thread to another. */
#define _GNU_SOURCE
#include "next.h"
#include <errno.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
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

struct search {
    uintptr_t code;
    int is_followed;
};

static int classify(struct dl_phdr_info *file, size_t size, void *pointer) {
    /* These take locks inside malloc or mmap, where the checker must not run, or for synchronisation that it follows in other ways. */
    static const char *const prefixes[] = {"libucm.", "libucs.", "libfabric.", "libopen-pal.", "libpsm", "libomp.", "libiomp"};
    struct search *search = pointer;
    const char *slash = strrchr(file->dlpi_name, '/'), *name = slash ? slash + 1 : file->dlpi_name;
    int holds_code = 0;
    (void)size;
    for (const ElfW(Phdr) *header = file->dlpi_phdr; header < file->dlpi_phdr + file->dlpi_phnum; header++)
        holds_code |= header->p_type == PT_LOAD && search->code - file->dlpi_addr - header->p_vaddr < header->p_memsz;
    if (!holds_code) return 0;
    search->is_followed = !strstr(name, "malloc");
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) search->is_followed &= strncmp(name, prefixes[i], strlen(prefixes[i])) != 0;
    return 1;
}

/* Whether the locks that the code at this address takes are the program's. */
static int is_followed(uintptr_t code) {
    /* The pages of code that have been classified, each with its answer in the low bit. */
    enum { PAGE = 4096, KNOWN = 256 };
    static _Atomic uintptr_t known[KNOWN];
    if (!has_threads() || !is_heard()) return 0;
    const uintptr_t page = code / PAGE * PAGE, entry = known[code / PAGE % KNOWN];
    if ((entry & ~1ul) == page) return entry & 1;
    struct search search = {code, 1};
    dl_iterate_phdr(classify, &search);
    known[code / PAGE % KNOWN] = page | search.is_followed;
    return search.is_followed;
}

#define ACQUIRES(name, object, parameters, arguments) \
    EXPORTED int name parameters { \
        const int result = NEXT(name) arguments; \
        if ((result == 0 || result == EOWNERDEAD) && is_followed(CALLER)) acquire((const volatile void *)(object)); \
        return result; \
    }

#define RELEASES(name, Object) \
    EXPORTED int name(Object *object) { \
        if (is_followed(CALLER)) release(object); \
        return NEXT(name)(object); \
    }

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
        if (is_followed(CALLER)) release(mutex); \
        const int result = NEXT_OF(__typeof__(name), #name, "GLIBC_2.3.2") arguments; \
        if (is_followed(CALLER)) acquire(mutex); \
        return result; \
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
