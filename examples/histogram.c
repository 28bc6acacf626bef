/* A histogram on a mailbox. Each PE owns some bins, and sends each of its keys to the PE that has the key's bin.
 *
 * Usage: histogram [KEYS_PER_PE] */
#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>

enum { BINS_PER_PE = 100000 };

/* It runs inside this PE's own mailbox calls, so it needs no atomics. */
static void count(const void *items, size_t len, void *counts) {
    for (size_t i = 0; i < len; i++) ((long *)counts)[((const int *)items)[i]]++;
}

int main(int argc, char **argv) {
    /* The sum of the bins of the keys that this PE has sent, less that of the keys that it has counted. */
    static long balance, total;
    const long keys = argc > 1 ? atol(argv[1]) : 10000000;
    long *counts = calloc(BINS_PER_PE, sizeof *counts);
    shmemx_mailbox_t box;
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes();
    if (shmemx_mailbox_create(SHMEM_TEAM_WORLD, sizeof(int), count, counts, &box) != 0) shmem_global_exit(1);

    const double start = shmemx_wtime();
    uint64_t key = me;
    for (long i = 0; i < keys; i++) {
        key = key * 6364136223846793005u + 1442695040888963407u;
        const int bin = (key >> 16 & 0xffffff) % BINS_PER_PE;
        shmemx_mailbox_send(box, &bin, (key >> 40) * pes >> 24);
        balance += bin;
    }
    shmemx_mailbox_drain(box);
    const double seconds = shmemx_wtime() - start;

    for (long bin = 0; bin < BINS_PER_PE; bin++) balance -= bin * counts[bin];
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &total, &balance, 1);
    if (me == 0) printf("%ld keys on each of %d PEs in %.3f s, %s\n", keys, pes, seconds, total == 0 ? "correct" : "WRONG");
    shmemx_mailbox_destroy(box);
    free(counts);
    shmem_finalize();
    return total != 0;
}
