/* A profiler that counts calls, and prints the counts of rank 0. With -DNEXT it finds each routine by dlsym. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

#ifdef NEXT
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#else
#define REAL(name) P##name
#endif

static int inits, allocations, puts_, flushes;

int MPI_Init(int *argc, char ***argv) { return inits++, REAL(MPI_Init)(argc, argv); }

int MPI_Win_allocate(MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *win) {
    return allocations++, REAL(MPI_Win_allocate)(size, unit, info, comm, base, win);
}

int MPI_Put(const void *from, int n, MPI_Datatype type, int rank, MPI_Aint at, int m, MPI_Datatype its, MPI_Win win) {
    return puts_++, REAL(MPI_Put)(from, n, type, rank, at, m, its, win);
}

int MPI_Win_flush(int rank, MPI_Win win) { return flushes++, REAL(MPI_Win_flush)(rank, win); }

int MPI_Finalize(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) printf("init %d, allocate %d, put %d, flush %d\n", inits, allocations, puts_, flushes);
    return PMPI_Finalize();
}
