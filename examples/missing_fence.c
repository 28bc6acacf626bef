/* Passes each PE's block around a ring, until every PE has them all. It has a bug on purpose, which
 * shared memory hides: see docs/debugging.md. Build it with -DFIXED for the cure. */
#include <shmem.h>
#include <stdio.h>

enum { WORDS = 16, ROUNDS = 20 };
static uint64_t arrived;

int main(void) {
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes;
    long *blocks = shmem_calloc(pes * WORDS, sizeof *blocks);
    uint64_t expected = 0;

    for (long round = 1; round <= ROUNDS; round++) {
        for (int i = 0; i < WORDS; i++) blocks[me * WORDS + i] = round;
        for (int step = 0; step < pes - 1; step++) {
            long *block = blocks + (me - step + pes) % pes * WORDS;
            shmem_long_put(block, block, WORDS, next);
#ifdef FIXED
            shmem_fence();
#endif
            shmem_signal_add(&arrived, 1, next);
            shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, ++expected);
        }
        for (int i = 0; i < pes * WORDS; i++)
            if (blocks[i] != round) {
                fprintf(stderr, "PE %d has a stale block\n", me);
                shmem_global_exit(3);
            }
        shmem_barrier_all();
    }
    if (me == 0) puts("every block arrived");
    shmem_finalize();
    return 0;
}
