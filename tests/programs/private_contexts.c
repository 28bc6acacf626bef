/* Operations on private contexts go on while no thread of the PE is in the library.
 *
 * Each thread sends a burst of small puts and one long put-with-signal to the next PE. It then waits for the
 * previous PE's with plain loads, so only the network's thread can finish what it has started. */
#include "../conformance/check.h"
#include <pthread.h>
#include <sched.h>

enum { THREADS = 3, SMALL = 100, LONG = 3 << 20 };
static long cells[THREADS][SMALL];
static uint64_t signals[THREADS];
static char *blocks;

static void *work(void *argument) {
    const long thread = (long)argument;
    char *block = blocks + thread * LONG, *source = malloc(LONG);
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    memset(source, 1 + me + thread, LONG);
    shmem_ctx_putmem_signal_nbi(ctx, block, source, LONG, &signals[thread], 1, SHMEM_SIGNAL_SET, next);
    for (int i = 0; i < SMALL; i++) shmem_ctx_long_p(ctx, &cells[thread][i], 1, next);

    while (!__atomic_load_n(&signals[thread], __ATOMIC_ACQUIRE)) sched_yield();
    const char sent = 1 + (me + pes - 1) % pes + thread;
    for (int i = 0; i < LONG; i++) CHECK(block[i] == sent);
    for (int i = 0; i < SMALL; i++)
        while (!__atomic_load_n(&cells[thread][i], __ATOMIC_ACQUIRE)) sched_yield();

    shmem_ctx_quiet(ctx);
    memset(source, 0, LONG);
    shmem_ctx_getmem(ctx, source, block, LONG, next);
    for (int i = 0; i < LONG; i++) CHECK(source[i] == 1 + me + thread);
    shmem_ctx_destroy(ctx);
    free(source);
    return NULL;
}

int main(void) {
    start_with(SHMEM_THREAD_MULTIPLE);
    blocks = shmem_malloc(THREADS * LONG);
    pthread_t threads[THREADS];
    for (long t = 0; t < THREADS; t++) pthread_create(&threads[t], NULL, work, (void *)t);
    for (int t = 0; t < THREADS; t++) pthread_join(threads[t], NULL);
    return finish();
}
