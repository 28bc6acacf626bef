/* A program of the 1990s: no finalize, old names, and the old header. */
#include <mpp/shmem.h>
#include <stdio.h>
#include <stdlib.h>

static long psync[_SHMEM_REDUCE_SYNC_SIZE];
static int work[_SHMEM_REDUCE_MIN_WRKDATA_SIZE], one = 1, total, late;

static void report(void) { printf("%d %d\n", total, late); }

int main(int argc, char **argv) {
    float I = 0; /* <complex.h> would have taken this name. */
    atexit(report);
    start_pes(0);
    start_pes(0);
    if (argc > 1 && _my_pe() == 1) return atoi(argv[1]);
    shmem_int_sum_to_all(&total, &one, 1, 0, 0, _num_pes(), work, psync);
    /* Only the finalize at exit makes sure that this has arrived before the report. */
    shmem_int_p(&late, 7, (_my_pe() + 1) % _num_pes());
    return (int)I;
}
