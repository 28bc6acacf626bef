/* Bugs for --check and --reorder to find, on three PEs. The first argument names one, and a second
 * argument asks for its cure. A comment in brackets marks a line that a message names. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>
#include <unistd.h>

enum { N = 8, ROUNDS = 40 };
static long data[N], sums[N], flag, lock, other_lock, psync[SHMEM_SYNC_SIZE], own[N];
static uint64_t signal, second;
static int cured;

static void fill(long *words, long value) {
    for (int i = 0; i < N; i++) words[i] = value;
}

/* PE 0 runs `send`, and PE 1 runs `receive` and must then have the round in `got`. */
#define ROUNDS_OF(send, receive) \
    for (long round = 1; round <= ROUNDS; round++) { \
        long got[N]; \
        fill(own, round); \
        if (me == 0) { \
            send; \
        } else if (me == 1) { \
            receive; \
            CHECK(got[0] == round && got[N - 1] == round); \
        } \
        shmem_barrier_all(); \
    }

static void await(long round) { shmem_signal_wait_until(&signal, SHMEM_CMP_GE, round); }
static void put(int pe) { shmem_long_put(data, own, N, pe); } /* [put] */
static void get(long *to, int pe) { shmem_long_get(to, data, N, pe); } /* [get] */

static void no_fence(void) {
    ROUNDS_OF(put(1); if (cured) shmem_fence(); shmem_signal_set(&signal, round, 1), await(round); get(got, 1))
}

static void no_fence_between_words(void) {
    ROUNDS_OF(shmem_long_p(data, round, 1); if (cured) shmem_fence(); shmem_long_p(&flag, round, 1),
              shmem_long_wait_until(&flag, SHMEM_CMP_GE, round); fill(got, shmem_long_g(data, 1)))
}

static void signal_overtakes(void) {
    ROUNDS_OF(put(1); if (cured) shmem_fence(); shmem_long_put_signal(sums, own, N, &signal, round, SHMEM_SIGNAL_SET, 1),
              await(round); get(got, 1))
}

static void wrong_signal(void) {
    ROUNDS_OF(shmem_long_put_signal(data, own, N, cured ? &signal : &second, round, SHMEM_SIGNAL_SET, 1);
              shmem_signal_set(cured ? &second : &signal, round, 1),
              await(round); get(got, 1))
}

static void third_pe(void) {
    ROUNDS_OF(put(2); if (cured) shmem_quiet(); else shmem_fence(); shmem_signal_set(&signal, round, 1),
              await(round); get(got, 2))
}

static void wrong_pe_quiet(void) {
    const int pe = cured ? 2 : 1;
    ROUNDS_OF(put(2); shmem_pe_quiet(&pe, 1); shmem_signal_set(&signal, round, 1), await(round); get(got, 2))
}

static void wrong_context(void) {
    shmem_ctx_t ctx;
    CHECK(!shmem_ctx_create(0, &ctx));
    ROUNDS_OF(shmem_ctx_long_put(ctx, data, own, N, 1); shmem_ctx_quiet(cured ? ctx : SHMEM_CTX_DEFAULT);
              shmem_signal_set(&signal, round, 1),
              await(round); get(got, 1))
}

static void sync_is_no_barrier(void) {
    ROUNDS_OF(put(1); if (cured) shmem_quiet(); shmem_sync(0, 0, 2, psync), shmem_sync(0, 0, 2, psync); get(got, 1))
}

static void get_after_fence(void) {
    ROUNDS_OF((void)0, put(2); if (cured) shmem_quiet(); else shmem_fence(); get(got, 2))
}

static void two_puts(void) {
    ROUNDS_OF((void)0, fill(own, 0); put(2); if (cured) shmem_fence(); fill(own, round); put(2); shmem_quiet(); get(got, 2))
}

static void source_reused(void) {
    ROUNDS_OF((void)0, shmem_long_put_nbi(data, own, N, 2); /* the macro's line is the one that is named */
              if (cured) shmem_local_complete(); fill(own, 0); shmem_quiet(); get(got, 2))
}

static void early_read(void) {
    ROUNDS_OF((void)0, put(2); shmem_quiet(); fill(own, 0); shmem_long_get_nbi(own, data, N, 2);
              if (cured) shmem_quiet(); memcpy(got, own, sizeof got); fill(own, -1); shmem_quiet())
}

static void get_then_put(void) {
    const int pe = 2;
    if (me != 0) return;
    shmem_long_get_nbi(sums, data, N, pe); /* [fill] */
    if (cured) shmem_pe_quiet(&pe, 1);
    shmem_long_put(data, sums, N, 1);
}

static void unrelated_pe_quiet(void) {
    const int pe = cured ? 1 : 2;
    ROUNDS_OF(put(1); shmem_pe_quiet(&pe, 1); shmem_signal_set(&signal, round, 1), await(round); get(got, 1))
}

static void source_freed(void) {
    long *source = calloc(1 << 20, 1);
    shmem_long_put_nbi(data, source, N, next);
    if (cured) shmem_quiet();
    free(source);
}

static void plan_without_fence(void) {
    shmemx_plan_t plan;
    shmem_req_h request;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    shmemx_plan_putmem(plan, data, own, sizeof own, 1); /* [step] */
    if (cured) shmemx_plan_fence(plan);
    shmemx_plan_signal(plan, &signal, 1, SHMEM_SIGNAL_ADD, 1);
    shmemx_plan_wait(plan, &second, 1, 1);
    ROUNDS_OF(shmemx_plan_start(plan, 1, &request); shmem_req_wait(&request),
              await(round); get(got, 1); shmem_signal_add(&second, 1, 0))
}

/* It passes with no option, since Farside's barrier does more than the standard's. */
static void barrier_for_a_context(void) {
    shmem_ctx_t ctx;
    CHECK(!shmem_ctx_create(0, &ctx));
    ROUNDS_OF(shmem_ctx_long_put(ctx, data, own, N, 1); if (cured) shmem_ctx_quiet(ctx); shmem_barrier(0, 0, 2, psync),
              shmem_barrier(0, 0, 2, psync); get(got, 1))
}

static void barrier_for_a_buffer(void) {
    shmem_ctx_t ctx;
    CHECK(!shmem_ctx_create(0, &ctx));
    shmem_ctx_long_put_nbi(ctx, data, own, N, next);
    if (cured) shmem_ctx_quiet(ctx);
    shmem_barrier_all();
    fill(own, 1);
}

static void barrier_for_a_private_context(void) {
    shmem_ctx_t ctx;
    CHECK(!shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx));
    if (me == 0) shmem_ctx_long_put(ctx, data, own, N, 1);
    if (cured) shmem_ctx_quiet(ctx);
    shmem_barrier_all();
    if (me == 1) get(sums, 1);
}

static void unlocked_update(void) {
    if (cured) shmem_set_lock(&lock);
    shmem_long_p(data + 2, shmem_long_g(data + 2, 0) + 1, 0);
    if (cured) shmem_clear_lock(&lock);
}

static void put_against_atomic(void) {
    if (me == 0 && !cured) shmem_long_p(&flag, 1, 2);
    else shmem_long_atomic_inc(&flag, 2);
}

static void put_against_reduction(void) {
    if (me == 0) put(1);
    if (cured) shmem_barrier_all();
    else shmem_sync_all();
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, sums, data, N);
}

static void past_the_block(void) {
    long *block = shmem_malloc(N * sizeof *block); /* [block] */
    shmem_malloc(N * sizeof *block);
    if (me == 1) shmem_long_p(block + N - cured, 1, 2); /* [overrun] */
}

/* This function of the program is named like an OpenSHMEM routine. */
static void shmem_fetch_row(void) { shmem_long_get(own, data + !cured, N, 2); } /* [row] */

static void past_the_variable(void) {
    if (me == 1) shmem_fetch_row();
}

static void past_the_dest_of_a_fetch(void) {
    long *block = shmem_malloc(N * sizeof *block);
    if (me == 1) shmem_long_atomic_fetch_nbi(block + N - cured, &flag, 2);
}

static void past_the_source(void) {
    long *small = shmem_malloc((N - !cured) * sizeof *small);
    if (me == 1) shmem_long_put(data, small, N, 2);
}

static void past_the_dest_of_a_collective(void) {
    shmem_long_fcollect(SHMEM_TEAM_WORLD, shmem_malloc((pes - !cured) * sizeof(long)), data, 1);
}

static void after_free(void) {
    long *stale = shmem_malloc(100); /* [stale] */
    shmem_free(stale); /* [free] */
    long *fresh = shmem_malloc(100);
    if (me == 2) shmem_long_g(cured ? fresh : stale, 0);
}

static void after_realloc(void) {
    long *stale = shmem_malloc(100), *wall = shmem_malloc(100), *moved = shmem_realloc(stale, 10000);
    if (me == 2) shmem_long_g(cured ? moved : stale, 0);
    shmem_free(wall);
}

static void freed_twice(void) {
    void *block = shmem_malloc(100);
    shmem_free(block);
    if (!cured) shmem_free(block);
}

static void plan_after_free(void) {
    shmemx_plan_t plan;
    shmem_req_h request;
    long *block = shmem_malloc(sizeof own);
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan) && !shmemx_plan_putmem(plan, block, own, sizeof own, next));
    if (!cured) shmem_free(block);
    CHECK(!shmemx_plan_start(plan, 1, &request) && !shmem_req_wait(&request));
}

static void signal_in_payload(void) {
    if (me == 0) shmem_long_put_signal(data, own, N - cured, (uint64_t *)data + N - 1, 1, SHMEM_SIGNAL_SET, 1);
}

static int is_odd_one(void) { return me == 2 && !cured; }

static void other_kind(void) {
    if (is_odd_one()) shmem_sync_all(); /* [odd] */
    else shmem_barrier_all(); /* [even] */
}

static void other_root(void) { shmem_long_broadcast(SHMEM_TEAM_WORLD, sums, data, 1, is_odd_one() ? 2 : 0); }
static void other_count(void) { shmem_long_sum_reduce(SHMEM_TEAM_WORLD, sums, data, is_odd_one() ? 2 : 3); }
static void other_size(void) { shmem_malloc(is_odd_one() ? 8 : 16); }

static void other_type(void) {
    if (is_odd_one()) shmem_double_sum_reduce(SHMEM_TEAM_WORLD, (double *)sums, (double *)data, 1);
    else shmem_long_sum_reduce(SHMEM_TEAM_WORLD, sums, data, 1);
}

static void other_operator(void) {
    if (me > 0) (is_odd_one() ? shmem_long_max_to_all : shmem_long_sum_to_all)(sums, data, 1, 1, 0, 2, own, psync);
}

static void other_nonblocking_type(void) {
    shmem_req_h request;
    if (is_odd_one()) shmemx_double_sum_reduce_nb(SHMEM_TEAM_WORLD, (double *)sums, (double *)data, 1, &request);
    else shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, sums, data, 1, &request);
    shmem_req_wait(&request);
}

static void foreign_unlock(void) {
    if (me == 0) shmem_set_lock(&lock);
    shmem_barrier_all();
    if (me == !cured) shmem_clear_lock(&lock);
}

static void leaked_request(void) {
    shmem_req_h request;
    shmem_team_sync_nb(SHMEM_TEAM_WORLD, &request); /* [start] */
    if (cured || me != 1) shmem_req_wait(&request);
}

static void stale_context(void) {
    shmem_ctx_t ctx;
    CHECK(!shmem_ctx_create(0, &ctx));
    if (!cured) shmem_ctx_destroy(ctx);
    shmem_ctx_long_p(ctx, &flag, 1, next); /* [handle] */
}

static void *wait_for_flag(void *unused) {
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 7); /* [wait] */
    return unused;
}

static void funneled(void) {
    pthread_t thread;
    flag = 7;
    CHECK(!pthread_create(&thread, NULL, wait_for_flag, NULL) && !pthread_join(thread, NULL));
}

static void serialized(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, wait_for_flag, NULL));
    for (int i = 0; i < (cured ? 10 : 10000); i++) usleep(1000), shmem_quiet();
    shmem_long_atomic_set(&flag, 7, me);
    pthread_join(thread, NULL);
}

static void missing_signal(void) {
    if (me == 0) shmem_long_atomic_set(&flag, 6 + cured, 1);
    if (me == 1) wait_for_flag(NULL);
}

static void missing_signal_in_a_thread(void) {
    pthread_t thread;
    flag = 6 + cured;
    CHECK(!pthread_create(&thread, NULL, wait_for_flag, NULL) && !pthread_join(thread, NULL));
}

static void crossed_locks(void) {
    long *first = me ? &lock : &other_lock, *then = me ? &other_lock : &lock;
    if (me < 2) shmem_set_lock(first);
    shmem_barrier_all();
    if (me == 2) return;
    if (cured) shmem_clear_lock(first);
    shmem_set_lock(then), shmem_clear_lock(then);
}

static void blocking_against_nonblocking(void) {
    shmem_req_h request;
    if (is_odd_one()) shmem_sync_all();
    else shmem_team_sync_nb(SHMEM_TEAM_WORLD, &request), shmem_req_wait(&request);
}

static void *set_flag_late(void *unused) {
    usleep(1500000);
    __atomic_store_n(&flag, 7, __ATOMIC_RELEASE);
    return unused;
}

/* No bug: every PE waits, but a thread that is out of the library will end that. */
static void slow_thread(void) {
    pthread_t thread;
    if (me == 0) pthread_create(&thread, NULL, set_flag_late, NULL), wait_for_flag(NULL), pthread_join(thread, NULL);
}

/* No bug: the flag is a store through a pointer, which the checker cannot see. */
static void flag_through_a_pointer(void) {
    volatile long *theirs = shmem_ptr(&flag, 1);
    ROUNDS_OF(put(1); shmem_fence(); *theirs = round, shmem_long_wait_until(&flag, SHMEM_CMP_GE, round); get(got, 1))
}

/* No bug to old programs: the wait is for the end of a put. */
static void wait_for_the_data(void) {
    ROUNDS_OF(shmem_long_put(sums, own, N, 1); shmem_fence(); put(1),
              shmem_long_wait_until(data + N - 1, SHMEM_CMP_GE, round); shmem_long_get(got, sums, N, 1))
}

/* No bug: the fence comes before the first pointer. */
static void late_pointer(void) {
    ROUNDS_OF(put(1); shmem_fence(); *(volatile long *)shmem_ptr(&flag, 1) = round; usleep(1000),
              shmem_long_wait_until(&flag, SHMEM_CMP_GE, round); get(got, 1))
}

/* No bug: the wait is for a payload, and not for its signal. */
static void wait_for_the_payload(void) {
    ROUNDS_OF(put(1); shmem_fence(); shmem_long_put_signal(&flag, own, 1, &signal, 1, SHMEM_SIGNAL_ADD, 1),
              shmem_long_wait_until(&flag, SHMEM_CMP_GE, round); get(got, 1))
}

/* No bug: a fetch may see a flag that is set after it has started. */
static void polling_without_blocking(void) {
    long seen = 0;
    ROUNDS_OF(usleep(2000); put(0); shmem_quiet(); shmem_long_atomic_set(&flag, round, 0),
              while (seen < round) (shmem_long_atomic_fetch_nbi(&seen, &flag, 0), usleep(3000), shmem_quiet());
              get(got, 0))
}

/* No bug: the blocks fill a heap of 4 MiB. */
static void full_heap(void) {
    shmem_free(shmem_malloc(1 << 20));
    CHECK(shmem_malloc(2 << 20) && shmem_malloc(2 << 20));
}

#define BUGS(X) \
    X(no_fence) X(no_fence_between_words) X(signal_overtakes) X(wrong_signal) X(third_pe) X(wrong_pe_quiet) \
    X(wrong_context) X(sync_is_no_barrier) X(get_after_fence) X(two_puts) X(source_reused) X(early_read) \
    X(plan_without_fence) X(unlocked_update) X(put_against_atomic) X(put_against_reduction) X(past_the_block) \
    X(past_the_variable) X(past_the_source) X(past_the_dest_of_a_collective) X(after_free) X(after_realloc) \
    X(freed_twice) X(plan_after_free) X(signal_in_payload) X(other_kind) X(other_root) X(other_count) \
    X(other_size) X(other_type) X(other_operator) X(other_nonblocking_type) X(foreign_unlock) X(leaked_request) \
    X(stale_context) X(funneled) X(serialized) X(missing_signal) X(missing_signal_in_a_thread) X(crossed_locks) \
    X(blocking_against_nonblocking) X(slow_thread) X(flag_through_a_pointer) X(wait_for_the_data) \
    X(get_then_put) X(unrelated_pe_quiet) X(source_freed) X(past_the_dest_of_a_fetch) X(late_pointer) \
    X(wait_for_the_payload) X(polling_without_blocking) X(full_heap) X(barrier_for_a_context) \
    X(barrier_for_a_buffer) X(barrier_for_a_private_context)

int main(int argc, char **argv) {
    cured = argc > 2;
    start_with(cured                             ? SHMEM_THREAD_MULTIPLE
               : !strcmp(argv[1], "funneled")    ? SHMEM_THREAD_FUNNELED
               : !strcmp(argv[1], "serialized")  ? SHMEM_THREAD_SERIALIZED
                                                 : SHMEM_THREAD_MULTIPLE);
#define RUN(name) if (!strcmp(argv[1], #name)) return name(), finish();
    BUGS(RUN)
    return 2;
}
