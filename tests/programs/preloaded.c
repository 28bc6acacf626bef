/* A shared object that uses libshmem around the life of whatever program it is loaded into. */
#include <shmem.h>
#include <stdio.h>

static long *count;

__attribute__((constructor)) static void start(void) {
    shmem_init();
    count = shmem_calloc(1, sizeof *count);
}

__attribute__((destructor)) static void finish(void) {
    shmem_long_atomic_inc(count, 0);
    shmem_barrier_all();
    if (shmem_my_pe() == 0) printf("C counted %ld PEs\n", *count);
    shmem_finalize();
}
