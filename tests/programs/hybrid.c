/* MPI and OpenSHMEM in one program. The argument orders their starts (M, S) and their ends (m, s). */
#include "check.h"
#include <mpi.h>

int main(int argc, char **argv) {
    static int total;
    for (const char *step = argc > 1 ? argv[1] : ""; *step; step++) {
        if (*step == 'M') MPI_Init(NULL, NULL);
        if (*step == 'S') start();
        if (step == argv[1] + 2) {
            int rank, sum;
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Allreduce(&me, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            shmem_int_atomic_add(&total, rank, next);
            shmem_barrier_all();
            CHECK(rank == me && sum == pes * (pes - 1) / 2 && total == previous);
        }
        if (*step == 'm') MPI_Finalize();
        if (*step == 's') finish();
    }
    return 0;
}
