/* Mistakes with a window on two ranks, by name. */
#include "check.h"
#include <sys/mman.h>

int main(int argc, char **argv) {
    long value = 1, got = 0;
    start();
    window w = open_window(ALLOCATE, 16);
    const char *bug = argv[argc - 1];
    MPI_Win_lock_all(0, w.win);
    if (me == 0) MPI_Put(&value, 1, MPI_LONG, 1, strcmp(bug, "range") ? 0 : 16, 1, MPI_LONG, w.win);
    if (me == 0 && !strcmp(bug, "overlap")) MPI_Get(&got, 1, MPI_LONG, 1, 0, 1, MPI_LONG, w.win);
    if (!strcmp(bug, "changed")) value = 2;
    /* The second put touches only bytes that the first names and does not reach. */
    if (me == 1) MPI_Put(&value, 1, MPI_LONG, 0, 0, 2, MPI_LONG, w.win), MPI_Put(&value, 1, MPI_LONG, 0, 8, 1, MPI_LONG, w.win);
    if (me == 0 && !strcmp(bug, "freed")) {
        long *page = mmap(NULL, 8, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        MPI_Put(page, 1, MPI_LONG, 1, 8, 1, MPI_LONG, w.win), munmap(page, 8);
    }
    if (me == 1 && !strcmp(bug, "deadlock")) MPI_Win_unlock_all(w.win), MPI_Win_fence(0, w.win);
    if (strcmp(bug, "unflushed")) MPI_Win_flush_all(w.win);
    MPI_Barrier(comm), MPI_Win_sync(w.win);
    if (me == 1) puts(*(long *)w.memory ? "arrived" : "missing"), fflush(stdout);
    MPI_Barrier(comm), MPI_Win_unlock_all(w.win);
    close_window(w);
    return MPI_Finalize();
}
