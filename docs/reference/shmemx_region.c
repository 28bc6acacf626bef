#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes();
    int *names = calloc(pes, sizeof *names);
    if (shmemx_region_register(names, pes * sizeof *names)) return 1;
    shmem_int_p(&names[me], 100 + me, 0);
    shmemx_region_unregister(names);
    if (me == 0) printf("the last PE has written %d\n", names[pes - 1]);
    free(names);
    shmem_finalize();
    return 0;
}
