/* Prints its argument, its PE, the job's size and the size of its node. With -DWITH_MPI, MPI_APPNUM too. */
#include "check.h"
#ifdef WITH_MPI
#include <mpi.h>
#endif

int main(int argc, char **argv) {
    char appnum[16] = "";
#ifdef WITH_MPI
    int *value, is_set;
    MPI_Init(NULL, NULL);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &value, &is_set);
    if (is_set) snprintf(appnum, sizeof appnum, " app %d", *value);
#endif
    start();
    printf("%s%d/%d:%d%s\n", argc > 1 ? argv[1] : "", me, pes, shmem_team_n_pes(SHMEM_TEAM_SHARED), appnum);
    shmem_finalize();
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return 0;
}
