/* Usage: exits CASE. Programs that end in other ways than by finalize and a return from main. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

static long flag, counter, value, psync[SHMEM_SYNC_SIZE], data[16], copy[16];
static void *block;

/* More than one message's worth, so that it opens connections of its own just before the end. */
static int broadcast_then_finalize(void) {
    start();
    shmem_long_broadcast(SHMEM_TEAM_WORLD, copy, data, 16, 0);
    shmem_barrier_all();
    return finish();
}

static int all_return(void) {
    start();
    shmem_long_broadcast(SHMEM_TEAM_WORLD, copy, data, 16, 0);
    shmem_long_p(&value, 1, (me + pes / 2) % pes);
    return me == 0 && puts("passed") < 0;
}

/* The others' last puts still arrive, and their memory can still be read. */
static int one_works_on(void) {
    start();
    value = me;
    shmem_barrier_all();
    if (me > 0) return shmem_long_atomic_inc(&counter, 0), printf("PE %d left", me), puts(""), 0;
    sleep(3);
    CHECK(shmem_long_atomic_fetch(&counter, 0) == pes - 1 && shmem_long_g(&value, pes - 1) == pes - 1);
    return puts("passed") < 0;
}

/* Each PE polls for most of the time, and one is always computing. */
static int token_ring(void) {
    start();
    const int ring = pes - 1, laps = 10;
    for (long lap = 1; me < ring && lap <= laps; lap++) {
        while (!shmem_long_test(&flag, SHMEM_CMP_GE, lap - (me == 0))) continue;
        usleep(60000);
        shmem_long_atomic_set(&flag, lap, (me + 1) % ring);
    }
    return me == 0 && puts("passed") < 0;
}

static void *read_for_good(void *stream) { return fgetc(stream) == EOF ? NULL : stream; }

/* The reader holds its stream's lock while it waits. */
static int reader(int ends_job) {
    int ends[2];
    pthread_t thread;
    start();
    CHECK(pipe(ends) == 0);
    pthread_create(&thread, NULL, read_for_good, fdopen(ends[0], "r"));
    usleep(100000), putchar('x');
    shmem_barrier_all();
    if (ends_job && me == 0) shmem_global_exit(4);
    return ends_job ? pause() : 0;
}
static int reader_at_return(void) { return reader(0); }
static int reader_at_global_exit(void) { return reader(1); }

static void finalize_late(void) { shmem_barrier_all(), finish(); }

/* The handler is registered before the library's, and PE 0 has already finalized when the others exit. */
static int early_handler(void) {
    atexit(finalize_late);
    start();
    if (me == 0) finalize_late(), _exit(fflush(NULL));
    return 0;
}

static void *sleep_for_good(void *nothing) {
    for (;;) pause();
    return nothing;
}

/* A second thread could end any wait, but not one for the last PE's part in a collective. */
static int needed_despite_threads(int is_active_set) {
    pthread_t thread;
    start();
    pthread_create(&thread, NULL, sleep_for_good, NULL);
    if (me < pes - 1) is_active_set ? shmem_barrier(0, 0, pes, psync) : shmem_barrier_all();
    return 0;
}
static int needed_in_barrier(void) { return needed_despite_threads(0); }
static int needed_in_active_set(void) { return needed_despite_threads(1); }

/* With three PEs on a node, PE 1 neither represents its node nor checks another node's liveness. */
static int one_stops(void) {
    start();
    if (me == 1) raise(SIGSTOP);
    return finish();
}

static void clean_up(void) { shmem_free(block), shmem_finalize(); }

static int one_fails(void) {
    start();
    block = shmem_malloc(8);
    atexit(clean_up);
    if (me == pes - 1) return 3;
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
    return 0;
}

static void leave(int number) {
    (void)number;
    exit(write(1, "left\n", 5) != 5);
}

static void meet(void) { shmem_barrier_all(); }

/* The signal lands inside the library, at a different place in each run. */
static int interrupted(void (*at_exit)(void)) {
    start();
    block = shmem_malloc(8);
    if (at_exit) atexit(at_exit);
    signal(SIGALRM, leave);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000 + getpid() % 1000}, NULL);
    for (;;) shmem_long_atomic_fetch_add(&counter, 1, next);
    return 1;
}
static int signal_in_atomics(void) { return interrupted(NULL); }
static int signal_then_clean_up(void) { return interrupted(clean_up); }
static int signal_then_barrier(void) { return interrupted(meet); }

/* PE 0 is interrupted while it holds the heap, which its exit handler would need. */
static int signal_in_malloc(void) {
    start();
    block = shmem_malloc(8);
    if (me > 0) return sleep(1), 0;
    atexit(clean_up);
    signal(SIGALRM, leave);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000}, NULL);
    return shmem_malloc(8) != NULL;
}

static void *finish_alone(void *finalizes) {
    usleep(200000);
    shmem_barrier_all();
    if (finalizes) finish();
    else if (me == 0) puts("passed");
    return NULL;
}

/* The plan starts the agent, so the library has a thread even on one node. */
static int main_thread_ends(int finalizes) {
    pthread_t thread;
    shmem_req_h request;
    shmemx_plan_t plan;
    start_with(SHMEM_THREAD_MULTIPLE);
    shmemx_plan_create(SHMEM_TEAM_WORLD, &plan), shmemx_plan_wait(plan, (uint64_t *)&flag, 1, 0);
    shmemx_plan_start(plan, 1, &request);
    shmem_barrier_all();
    shmem_long_atomic_set(&flag, 1, next);
    shmem_req_wait(&request);
    pthread_create(&thread, NULL, finish_alone, finalizes ? &flag : NULL);
    pthread_exit(NULL);
}
static int thread_finalizes(void) { return main_thread_ends(1); }
static int thread_returns(void) { return main_thread_ends(0); }

static void *waits(void *nothing) { return shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1), nothing; }

static void *waits_for_any(void *nothing) { return shmem_long_wait_until_any(data, 2, NULL, SHMEM_CMP_EQ, 1), nothing; }

static void *tests(void *nothing) {
    while (!shmem_long_test(&flag, SHMEM_CMP_EQ, 1)) continue;
    return nothing;
}

static void *adds(void *nothing) {
    for (;;) {
        shmem_long_atomic_fetch_add(&counter, 1, next), shmem_long_p(&value, 1, next), shmem_quiet();
        if (is_near(next)) pthread_testcancel();
    }
    return nothing;
}

/* Each thread is cancelled inside the library, which must work as before. */
static int cancelled(void) {
    void *(*const work[])(void *) = {waits, waits_for_any, tests, adds}, *result;
    start_with(SHMEM_THREAD_MULTIPLE);
    for (int round = 0; round < 24; round++) {
        pthread_t thread;
        pthread_create(&thread, NULL, work[round % 4], NULL);
        usleep(round * 500);
        CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
        shmem_barrier_all();
    }
    CHECK(shmem_long_g(&flag, next) == 0);
    return finish();
}

int main(int argc, char **argv) {
#define CASE(name) if (argc > 1 && !strcmp(argv[1], #name)) return name()
    CASE(broadcast_then_finalize); CASE(all_return); CASE(one_works_on); CASE(early_handler);
    CASE(token_ring); CASE(reader_at_return); CASE(reader_at_global_exit);
    CASE(needed_in_barrier); CASE(needed_in_active_set); CASE(one_stops); CASE(one_fails);
    CASE(signal_in_atomics); CASE(signal_then_clean_up); CASE(signal_then_barrier); CASE(signal_in_malloc);
    CASE(thread_finalizes); CASE(thread_returns); CASE(cancelled);
    return 2;
}
