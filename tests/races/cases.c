/* Mistakes that only an instrumented program shows, and correct programs that look like them, on two PEs. The first argument
 * names one, and a second argument asks for its cure. A comment in brackets marks a line that a message names. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>
#include <unistd.h>

enum { N = 16, ROUNDS = 30 };
static long data[N], sums[N], grid[N][N], flag, flags[N], total;
static uint64_t arrived;
static int cured;

static void fill(long *words, long value) {
    for (int i = 0; i < N; i++) words[i] = value; /* [fill] */
}

static long sum(const long *words) {
    long result = 0;
    for (int i = 0; i < N; i++) result += words[i]; /* [sum] */
    return result;
}

/* PE 0 runs `send`, and PE 1 runs `receive` and must then have the round in `data`. */
#define ROUNDS_OF(send, receive) \
    for (long round = 1; round <= ROUNDS; round++) { \
        long own[N], seen = N * round; \
        fill(own, round); \
        if (me == 0) { \
            send; \
        } else { \
            receive; \
            seen = sum(data); \
        } \
        shmem_barrier_all(); \
        CHECK(seen == N * round); \
    }

static void put(const long *own) { shmem_long_put(data, own, N, 1); } /* [put] */

static void halo_read_early(void) {
    ROUNDS_OF(put(own); if (cured) shmem_fence(); shmem_signal_set(&arrived, round, 1), shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, round))
}

static void polled_without_a_fence(void) {
    ROUNDS_OF(put(own); if (cured) shmem_fence(); shmem_long_p(&flag, round, 1), while (*(volatile long *)&flag < round) {})
}

static void get_read_early(void) {
    long got[N] = {0};
    fill(data, 1);
    shmem_barrier_all();
    shmem_long_get_nbi(got, data, N, next); /* [get] */
    if (cured) shmem_quiet();
    const long seen = sum(got);
    shmem_quiet();
    CHECK(seen == N);
}

static void reduction_read_early(void) {
    shmem_req_h request;
    fill(data, 1);
    shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, sums, data, N, &request); /* [reduce] */
    if (cured) shmem_req_wait(&request);
    const long seen = sum(sums);
    if (!cured) shmem_req_wait(&request);
    CHECK(seen == 2 * N);
}

static void plan_source_reused(void) {
    shmemx_plan_t plan;
    shmem_req_h request;
    long own[N];
    fill(own, 1);
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    shmemx_plan_putmem(plan, data, own, sizeof own, next); /* [step] */
    shmemx_plan_start(plan, 1, &request);
    if (cured) shmem_req_wait(&request);
    fill(own, 2);
    if (!cured) shmem_req_wait(&request);
    shmem_barrier_all();
    CHECK(sum(data) == N);
}

static void atomics_of_two_types(void) {
    if (me == 0 && !cured) shmem_double_atomic_set((void *)&total, 0, 0);
    else shmem_long_atomic_add(&total, 1, 0);
    shmem_barrier_all();
    CHECK(me > 0 || total == 2);
}

/* PE 1 walks down one column, while PE 0 puts to that column or to the next. */
static void column(void) {
    if (me == 0) shmem_long_p(&grid[9][3 + cured], 1, 1);
    for (int row = 0; me == 1 && row < N; row++) grid[row][3] = row; /* [column] */
}

static void store_past_the_block(void) {
    long *block = shmem_malloc((N - !cured) * sizeof *block); /* [block] */
    if (me == 1) fill(block, 1);
}

static void store_after_free(void) {
    long *block = shmem_malloc(sizeof data);
    if (!cured) shmem_free(block); /* [free] */
    if (me == 1) fill(block, 1);
}

/* No bug in any of the rest. */
#define SEND put(own); shmem_fence(); shmem_long_p(&flag, round, 1)

/* The flag is there before the first look at it. */
static void poll_that_passes_at_once(void) { ROUNDS_OF(SEND, usleep(3000); while (flag < round) usleep(10)) }

__attribute__((noinline)) static long read_flag(void) { return flag; }
static void poll_through_a_function(void) { ROUNDS_OF(SEND, while (read_flag() < round) usleep(10)) }

__attribute__((noinline)) static int find_message(long round) {
    for (int i = 0; i < N; i++)
        if (flags[i] == round) return i;
    return -1;
}

static void poll_of_many_flags(void) {
    ROUNDS_OF(put(own); shmem_fence(); shmem_long_p(&flags[round % N], round, 1), while (find_message(round) < 0) usleep(10))
}

static void poll_by_memcmp(void) { ROUNDS_OF(SEND, while (memcmp(&flag, &(long){round}, sizeof flag)) usleep(10)) }

static void poll_and_reset(void) {
    ROUNDS_OF(put(own); shmem_fence(); shmem_long_atomic_inc(&flag, 1), while (!flag) usleep(10); flag = 0)
}

static void poll_of_the_last_word(void) {
    ROUNDS_OF(put(own); shmem_fence(); shmem_long_put(sums, own, N, 1), while (sums[N - 1] < round) usleep(10))
}

static void flag_through_a_pointer(void) {
    long *theirs = shmem_ptr(data, 1);
    volatile long *their_flag = shmem_ptr(&flag, 1);
    if (shmem_team_n_pes(SHMEM_TEAM_SHARED) == 1) return;
    ROUNDS_OF(fill(theirs, round); *their_flag = 1, shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1); flag = 0)
}

/* Each PE sends its buffer, and gets the answer in the same buffer. */
static void ping_pong_in_one_buffer(void) {
    for (long round = 1; round <= ROUNDS; round++) {
        if (me == 1) shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, round);
        fill(data, sum(data) / N + 1);
        shmem_long_put_signal_nbi(data, data, N, &arrived, round, SHMEM_SIGNAL_SET, next);
        if (me == 0) shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, round);
    }
    shmem_barrier_all();
    CHECK(sum(data) == 2 * ROUNDS * N);
}

static void *get_into_new_blocks(void *unused) {
    for (int i = 0; i < 200; i++) {
        long *block = malloc(i % 2 ? sizeof data : 1 << 20);
        fill(block, 1), shmem_long_get_nbi(block, data, N, next), shmem_quiet();
        CHECK(sum(block) == 0);
        free(block);
    }
    return unused;
}

/* Freed memory passes between threads that never synchronise. */
static void threads_that_share_an_allocator(void) {
    pthread_t threads[40];
    for (int i = 0; i < 40; i++) CHECK(!pthread_create(&threads[i], NULL, get_into_new_blocks, NULL));
    for (int i = 0; i < 40; i++) pthread_join(threads[i], NULL);
}

#define CASES(X) \
    X(halo_read_early) X(polled_without_a_fence) X(get_read_early) X(reduction_read_early) X(plan_source_reused) \
    X(atomics_of_two_types) X(column) X(store_past_the_block) X(store_after_free) X(poll_that_passes_at_once) \
    X(poll_through_a_function) X(poll_of_many_flags) X(poll_by_memcmp) X(poll_and_reset) X(poll_of_the_last_word) \
    X(flag_through_a_pointer) X(ping_pong_in_one_buffer) X(threads_that_share_an_allocator)

int main(int argc, char **argv) {
    cured = argc > 2;
    start_with(SHMEM_THREAD_MULTIPLE);
#define RUN(name) if (!strcmp(argv[1], #name)) return name(), finish();
    CASES(RUN)
    return 2;
}
