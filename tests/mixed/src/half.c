#include <shmem.h>

long static_mailbox;

/* Puts this PE's number in the next one's `dest`, and signals it. */
void greet_next(long *dest, uint64_t *signal) {
    long me = shmem_my_pe();
    shmem_long_put_signal(dest, &me, 1, signal, 1, SHMEM_SIGNAL_ADD, (me + 1) % shmem_n_pes());
}
