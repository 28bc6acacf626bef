#include <shmemx.h>
#include <stdio.h>

int main(void) {
    static long inbox;
    long value = 7;
    shmem_init();
    const double start = shmemx_wtime();
    shmem_long_put_nbi(&inbox, &value, 1, (shmem_my_pe() + 1) % shmem_n_pes());
    shmem_local_complete();
    value = 8;
    shmem_barrier_all();
    printf("%ld has arrived after %g s\n", inbox, shmemx_wtime() - start);
    shmem_finalize();
    return inbox != 7;
}
