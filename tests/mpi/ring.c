/* Each rank makes one window, and three puts and flushes to the next rank. */
#include "check.h"

int main(void) {
    MPI_Init(NULL, NULL), use(MPI_COMM_WORLD);
    window w = open_window(ALLOCATE, 3 * sizeof me);
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < 3; i++) MPI_Put(&me, 1, MPI_INT, next, i * sizeof me, 1, MPI_INT, w.win), MPI_Win_flush(next, w.win);
    MPI_Win_unlock_all(w.win), MPI_Barrier(comm);
    for (int i = 0; i < 3; i++) CHECK(((int *)w.memory)[i] == previous);
    close_window(w);
    return finish();
}
