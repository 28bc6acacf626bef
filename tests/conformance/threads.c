/* Threads use contexts, locks, teams and active sets at once. */
#include "check.h"
#include <pthread.h>

enum { THREADS = 3 };
#define ROUNDS scaled(200)
static shmem_team_t teams[THREADS];
static long counter, guarded, lock, sums[THREADS][2], psync[THREADS][SHMEM_SYNC_SIZE], go;

static void *work(void *argument) {
    const long thread = (long)argument;
    for (long round = 0; round < ROUNDS; round++) {
        shmem_ctx_t ctx;
        CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
        shmem_ctx_long_atomic_inc(ctx, &counter, next);
        shmem_ctx_destroy(ctx);

        shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_clear_lock(&lock);

        shmem_team_t copy;
        long *sum = sums[thread];
        CHECK(shmem_team_split_strided(teams[thread], 0, 1, pes, NULL, 0, &copy) == 0);
        sum[0] = thread + round;
        shmem_long_sum_reduce(copy, sum, sum, 1);
        shmem_long_sum_to_all(sum, sum, 1, 0, 0, pes, sum + 1, psync[thread]);
        CHECK(sum[0] == (thread + round) * pes * pes);
        shmem_team_destroy(copy);
    }
    return NULL;
}

static void *wait_for_go(void *unused) {
    shmem_long_wait_until(&go, SHMEM_CMP_EQ, 1);
    return unused;
}

int main(void) {
    start_with(SHMEM_THREAD_MULTIPLE);
    pthread_t threads[THREADS], blocked;
    pthread_create(&blocked, NULL, wait_for_go, NULL);
    for (int t = 0; t < THREADS; t++) CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &teams[t]));
    for (long t = 0; t < THREADS; t++) pthread_create(&threads[t], NULL, work, (void *)t);
    for (int round = 0; round < ROUNDS; round++) shmem_free(shmem_malloc(1 + round));
    for (int t = 0; t < THREADS; t++) pthread_join(threads[t], NULL);
    shmem_barrier_all();
    CHECK(counter == THREADS * ROUNDS && shmem_long_g(&guarded, 0) == THREADS * ROUNDS * pes);
    shmem_long_atomic_set(&go, 1, next);
    pthread_join(blocked, NULL);
    return finish();
}
