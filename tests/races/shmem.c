/* The matrix for OpenSHMEM, on three PEs. MEMORY=stack or MEMORY=malloc moves the bytes of the ways within one PE. With
 * -DWITH_MPI the ways are MPI's. */
#include <pthread.h>
#include <semaphore.h>
#include <shmemx.h>
#include <stdatomic.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

static long ones[] = {1, 1, 1, 1};
static long *targets, *buffers;
static uint64_t unread;
static int me;

/* Buffers that no other access has used. Each thread has its own, since a shared counter would synchronise them. */
static _Thread_local long used, share;
static long *fresh_in(long *pool) { return pool + 4 * (4096 * share + used++ % 4096); }
static long *fresh(void) { return fresh_in(buffers); }
static long *fresh_target(void) { return fresh_in(targets); }

#define KINDS "shmem_kinds.h"
#include "matrix.h"

static int is_zero(long *word, int pe) { return (pe == OWNER ? *word : shmem_long_g(word, OWNER)) == 0; }

static void first_complete(const struct pair *pair) {
    first(pair);
    if (pair->variant != INCOMPLETE) shmem_quiet();
}

/* One PE makes the first access and does `tell`. The other does `wait`. */
#define WAY(name, tell, ...) \
    static void name(const struct pair *pair) { \
        if (me == pair->from) first_complete(pair), tell; \
        if (me == pair->to) SECOND_AFTER(__VA_ARGS__); \
    }

/* All PEs make one call. */
#define COLLECTIVE(name, ...) \
    static void name(const struct pair *pair) { \
        if (me == pair->from) first_complete(pair); \
        if (me == pair->to) SECOND_AFTER(__VA_ARGS__); \
        else { __VA_ARGS__; } \
    }

#ifdef WITH_MPI
#define COMM MPI_COMM_WORLD
WAY(mpi_message, MPI_Send(NULL, 0, MPI_INT, pair->to, 0, COMM), MPI_Recv(NULL, 0, MPI_INT, pair->from, 0, COMM, MPI_STATUS_IGNORE))
WAY(mpi_request, MPI_Send(NULL, 0, MPI_INT, pair->to, 0, COMM), MPI_Request request; MPI_Irecv(NULL, 0, MPI_INT, pair->from, 0, COMM, &request); MPI_Wait(&request, MPI_STATUS_IGNORE))
COLLECTIVE(mpi_barrier, MPI_Barrier(COMM))
COLLECTIVE(mpi_allreduce, int value = 1; MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, COMM))

static const struct way ways[] = {{.name = "mpi_message", mpi_message}, {.name = "mpi_request", mpi_request}, {.name = "mpi_barrier", mpi_barrier},
                                  {.name = "mpi_allreduce", mpi_allreduce}, {0}};
#else
static long flags[1], lock, sum;
static uint64_t arrived;
#define SET_FLAG shmem_long_p(flags, pair->number, pair->to)

COLLECTIVE(by_barrier, shmem_barrier_all())
COLLECTIVE(by_sync, shmem_sync_all())
COLLECTIVE(by_reduction, shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &sum, ones, 1))
COLLECTIVE(by_request, shmem_req_h request; shmem_team_sync_nb(SHMEM_TEAM_WORLD, &request); shmem_req_wait(&request))
WAY(by_signal, shmem_signal_set(&arrived, pair->number, pair->to), shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, pair->number))
WAY(by_wait, SET_FLAG, shmem_long_wait_until(flags, SHMEM_CMP_GE, pair->number))
WAY(by_test, SET_FLAG, while (!shmem_long_test(flags, SHMEM_CMP_GE, pair->number)) {})
WAY(by_fetch, shmem_long_atomic_set(flags, pair->number, pair->from), while (shmem_long_atomic_fetch(flags, pair->from) < pair->number) usleep(10))
WAY(by_volatile_load, SET_FLAG, while (*(volatile long *)flags < pair->number) usleep(10))
WAY(by_atomic_load, SET_FLAG, while (__atomic_load_n(flags, __ATOMIC_ACQUIRE) < pair->number) usleep(10))
/* Accesses that no call separates from a plain poll count as coming after it. */
WAY(by_plain_load, SET_FLAG, shmem_quiet(); while (flags[0] < pair->number) usleep(10))

static void by_third_pe(const struct pair *pair) {
    const int third = 3 - pair->from - pair->to;
    if (me == pair->from) first_complete(pair), shmem_long_p(flags, pair->number, third);
    if (me == third) shmem_long_wait_until(flags, SHMEM_CMP_GE, pair->number), SET_FLAG;
    if (me == pair->to) SECOND_AFTER(shmem_long_wait_until(flags, SHMEM_CMP_GE, pair->number));
}

static void by_lock(const struct pair *pair) {
    if (me == pair->from) shmem_set_lock(&lock);
    shmem_sync_all();
    if (me == pair->from) first(pair), shmem_clear_lock(&lock);
    if (me == pair->to) SECOND_AFTER(shmem_set_lock(&lock), shmem_clear_lock(&lock));
}

static void by_fence(const struct pair *pair) {
    if (me == pair->from) first(pair), pair->variant == INCOMPLETE ? (void)0 : shmem_fence(), SET_FLAG;
    if (me == pair->to) SECOND_AFTER(shmem_long_wait_until(flags, SHMEM_CMP_GE, pair->number));
}

/* Within one thread, only a missing completion makes a race. */
#define COMPLETION(name, ...) \
    static void name(const struct pair *pair) { \
        if (me != OWNER) return; \
        first(pair); \
        SECOND_AFTER(__VA_ARGS__); \
    }

COMPLETION(by_quiet, shmem_quiet())
COMPLETION(by_pe_quiet, shmem_pe_quiet((int[]){0}, 1); shmem_pe_quiet((int[]){2}, 1))
COMPLETION(by_local_complete, shmem_local_complete())

/* The target of the put has seen it, and answers. */
static void by_reply(const struct pair *pair) {
    if (me == 2) shmem_long_wait_until(flags, SHMEM_CMP_GE, pair->number), shmem_long_p(flags, pair->number, OWNER);
    if (me != OWNER) return;
    first(pair), shmem_fence(), shmem_long_p(flags, pair->number, 2);
    SECOND_AFTER(shmem_long_wait_until(flags, SHMEM_CMP_GE, pair->number));
}

/* Threads. A pipe puts them in order without the checker's knowing. */
static int order[2];
static void go(void) { if (write(order[1], "", 1) != 1) abort(); }
static void await_go(void) { if (read(order[0], &(char){0}, 1) != 1) abort(); }

static void first_on_a_thread(const struct pair *pair) {
    const long own_share = share, own_used = used;
    share = 1, used = pair->number;
    first_complete(pair);
    share = own_share, used = own_used;
}

#define THREAD(name, before, after, ...) \
    static void *name##_thread(void *argument) { \
        const struct pair *pair = argument; \
        before, first_on_a_thread(pair), after, go(); \
        return NULL; \
    } \
    static void name(const struct pair *pair) { \
        pthread_t thread; \
        int is_joined = 0; \
        if (me != OWNER || pthread_create(&thread, NULL, name##_thread, (void *)pair)) return; \
        await_go(); \
        SECOND_AFTER(__VA_ARGS__); \
        if (!is_joined) pthread_join(thread, NULL); \
    }

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;
static sem_t semaphore;
static long done;
#define NOTHING (void)0

THREAD(by_join, NOTHING, NOTHING, is_joined = !pthread_join(thread, NULL))
THREAD(by_mutex, pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex), pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex))
THREAD(by_rwlock, pthread_rwlock_wrlock(&rwlock), pthread_rwlock_unlock(&rwlock), pthread_rwlock_rdlock(&rwlock), pthread_rwlock_unlock(&rwlock))
THREAD(by_semaphore, NOTHING, sem_post(&semaphore), sem_wait(&semaphore))
THREAD(by_thread_barrier, NOTHING, (go(), pthread_barrier_wait(&barrier)), pthread_barrier_wait(&barrier), await_go())
THREAD(by_condition, NOTHING, (go(), usleep(500), pthread_mutex_lock(&mutex), done = pair->number, pthread_cond_signal(&condition), pthread_mutex_unlock(&mutex)),
       pthread_mutex_lock(&mutex); while (done < pair->number) pthread_cond_wait(&condition, &mutex); pthread_mutex_unlock(&mutex), await_go())
THREAD(by_atomic_flag, NOTHING, __atomic_store_n(buffers - 1, pair->number, __ATOMIC_RELEASE), while (__atomic_load_n(buffers - 1, __ATOMIC_ACQUIRE) < pair->number) {})
THREAD(by_volatile_flag, NOTHING, *(volatile long *)&done = pair->number, while (*(volatile long *)&done < pair->number) {})

#define PRAGMA(text) _Pragma(#text)

/* Thread 1 makes the first access inside a construct, and thread 0 enters the same construct afterwards. */
#define EXCLUSION(name, enter, leave) \
    static void name(const struct pair *pair) { \
        if (me != OWNER) return; \
        PRAGMA(omp parallel num_threads(2)) \
        if (omp_get_thread_num() == 1) { \
            enter first_on_a_thread(pair); \
            leave, go(); \
        } else { \
            await_go(); \
            SECOND_AFTER(enter {} leave); \
        } \
    }

static omp_lock_t omp_lock;
EXCLUSION(by_critical, PRAGMA(omp critical), NOTHING)
EXCLUSION(by_named_critical, PRAGMA(omp critical(name)), NOTHING)
EXCLUSION(by_omp_lock, omp_set_lock(&omp_lock);, omp_unset_lock(&omp_lock))

/* Thread 1 makes the first access, and both then pass a construct that ends in a barrier. */
#define WORKSHARE(name, construct, ...) \
    static void name(const struct pair *pair) { \
        if (me != OWNER) return; \
        PRAGMA(omp parallel num_threads(2)) { \
            if (omp_get_thread_num() == 1) first_on_a_thread(pair); \
            else if (pair->variant == EARLY) second(pair); \
            PRAGMA(construct) __VA_ARGS__ \
            if (omp_get_thread_num() == 0 && pair->variant != EARLY) second(pair); \
        } \
    }

WORKSHARE(by_omp_barrier, omp barrier)
WORKSHARE(by_omp_for, omp for schedule(dynamic), for (int i = 0; i < 2; i++) {})
WORKSHARE(by_omp_single, omp single, {})

static void by_region_end(const struct pair *pair) {
    if (me != OWNER) return;
#pragma omp parallel num_threads(2)
    if (omp_get_thread_num() == 1) first_on_a_thread(pair);
    else if (pair->variant == EARLY) second(pair);
    if (pair->variant != EARLY) second(pair);
}

static void by_sections(const struct pair *pair) {
    if (me != OWNER) return;
#pragma omp parallel num_threads(2)
    {
        /* The first section waits for the second, so two threads run them. */
#pragma omp sections
        {
#pragma omp section
            await_go(), first_on_a_thread(pair);
#pragma omp section
            share = 2, used = pair->number, go(), pair->variant == EARLY ? second(pair) : NOTHING;
        }
#pragma omp single
        if (pair->variant != EARLY) share = 2, used = pair->number, second(pair);
    }
}

static void by_ordered(const struct pair *pair) {
    if (me != OWNER) return;
#pragma omp parallel for ordered schedule(static, 1) num_threads(2)
    for (int i = 0; i < 2; i++) {
        if (i == 1) share = 2, used = pair->number;
        if (i == 1 && pair->variant == EARLY) second(pair);
#pragma omp ordered
        if (i == 0) first_on_a_thread(pair);
        else if (pair->variant != EARLY) second(pair);
    }
}

/* The other thread runs a task with the first access, while this one is held up. */
#define TASKS(name, ...) \
    static void name(const struct pair *pair) { \
        if (me != OWNER) return; \
        PRAGMA(omp parallel num_threads(2)) PRAGMA(omp master) { __VA_ARGS__; } \
    }
#define FIRST_AS(construct) PRAGMA(construct) { first_on_a_thread(pair), go(); }

TASKS(by_taskwait, FIRST_AS(omp task) await_go(); SECOND_AFTER(PRAGMA(omp taskwait)))
TASKS(by_taskgroup, PRAGMA(omp taskgroup) { FIRST_AS(omp task) await_go(); if (pair->variant == EARLY) second(pair); } if (pair->variant != EARLY) second(pair))
TASKS(by_dependence, FIRST_AS(omp task depend(out : done)) await_go(); SECOND_AFTER(PRAGMA(omp task depend(in : done) if (0)) { usleep(0); }))
TASKS(by_taskloop, PRAGMA(omp taskloop nogroup) for (int i = 7; i < 8; i++) { if (i == 7) first_on_a_thread(pair), go(); } await_go(); SECOND_AFTER(PRAGMA(omp taskwait)))

#define ROW(function, ...) {.name = #function, .run = function, __VA_ARGS__}
#define OF_THREADS(function) ROW(function, IN_ONE_PE)
static const struct way ways[] = {
    ROW(by_barrier, COMPLETES), ROW(by_sync), ROW(by_reduction), ROW(by_request), ROW(by_signal), ROW(by_wait), ROW(by_test), ROW(by_fetch),
    ROW(by_volatile_load), ROW(by_atomic_load), ROW(by_plain_load), ROW(by_third_pe), ROW(by_lock, COMPLETES),
    ROW(by_fence, .first_needs = FENCED, .second_needs = OWN),
    ROW(by_quiet, IN_ONE_PE | COMPLETES, PENDING), ROW(by_pe_quiet, IN_ONE_PE | COMPLETES, PENDING),
    ROW(by_local_complete, IN_ONE_PE | COMPLETES, PENDING | SOURCE), ROW(by_reply, IN_ONE_PE | COMPLETES, PENDING | SOURCE),
    OF_THREADS(by_join), OF_THREADS(by_mutex), OF_THREADS(by_rwlock), OF_THREADS(by_semaphore), OF_THREADS(by_thread_barrier),
    OF_THREADS(by_condition), OF_THREADS(by_atomic_flag), OF_THREADS(by_volatile_flag),
    OF_THREADS(by_critical), OF_THREADS(by_named_critical), OF_THREADS(by_omp_lock), OF_THREADS(by_omp_barrier), OF_THREADS(by_omp_for),
    OF_THREADS(by_omp_single), OF_THREADS(by_region_end), OF_THREADS(by_sections), OF_THREADS(by_ordered),
    OF_THREADS(by_taskwait), OF_THREADS(by_taskgroup), OF_THREADS(by_dependence), OF_THREADS(by_taskloop), {0}};
#endif

/* Only a PE of the owner's node has a pointer to its memory. */
static int can_run(int properties) { return (properties & (OWN | PLAIN)) != PLAIN || shmem_team_n_pes(SHMEM_TEAM_SHARED) == 3; }

static void meet(void) {
    /* Otherwise the barrier could complete an incomplete access before the second access has looked. */
    if (getenv("VERIFY")) shmem_sync_all();
    shmem_barrier_all();
}

int main(int argc, char **argv) {
    static long symmetric[DATA];
    long on_stack[DATA];
    const char *where = getenv("MEMORY") ? getenv("MEMORY") : "";
    int provided;
#ifdef WITH_MPI
    MPI_Init(&argc, &argv);
#else
    if (pipe(order) || pthread_barrier_init(&barrier, NULL, 2) || sem_init(&semaphore, 0, 0)) return 2;
    omp_init_lock(&omp_lock);
#endif
    shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided);
    me = shmem_my_pe();
    targets = shmem_calloc(3 * 4096, sizeof ones), buffers = (long *)calloc(3 * 4096 + 1, sizeof ones) + 2;
    long *memory = symmetric;
    if (!strcmp(where, "stack")) memory = on_stack;
    if (!strcmp(where, "malloc")) memory = calloc(1, sizeof on_stack);
    const int status = run_matrix(argc, argv, ways, memory, me, can_run, meet);
    shmem_finalize();
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return status;
}
