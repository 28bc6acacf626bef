/* Portable MPI benchmark for two ranks: 256 fetches from a window. With an argument all are in flight together, and
 * without one each is completed before the next starts. Prints "row nanoseconds" for one fetch, and aborts on wrong
 * data. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 256, ROUNDS = 20 };
static MPI_Win win;
static long got[COUNT];

static void rget(int is_together) {
    MPI_Request requests[COUNT];
    for (int i = 0; i < COUNT; i++) {
        MPI_Rget(got + i, 1, MPI_LONG, 1, i, 1, MPI_LONG, win, requests + i);
        if (!is_together) MPI_Wait(requests + i, MPI_STATUS_IGNORE);
    }
    for (int i = 0; is_together && i < COUNT; i++) MPI_Wait(requests + i, MPI_STATUS_IGNORE);
}

static void compare_and_swap(int is_together) {
    static const long never = -1;
    for (int i = 0; i < COUNT; i++) {
        MPI_Compare_and_swap(&never, &never, got + i, MPI_LONG, 1, i, win);
        if (!is_together || i == COUNT - 1) MPI_Win_flush(1, win);
    }
}

static void measure(const char *name, void (*row)(int), int is_together) {
    double total = 0;
    for (int round = 0; round <= ROUNDS; round++) {
        for (int i = 0; i < COUNT; i++) got[i] = -1;
        double start = MPI_Wtime();
        row(is_together);
        if (round > 0) total += MPI_Wtime() - start;
        for (int i = 0; i < COUNT; i++)
            if (got[i] != i) MPI_Abort(MPI_COMM_WORLD, 3);
    }
    printf("%s %.1f\n", name, total * 1e9 / ROUNDS / COUNT);
}

int main(int argc, char **argv) {
    int me;
    long *memory;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Win_allocate(sizeof got, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &win);
    for (int i = 0; i < COUNT; i++) memory[i] = i;
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    MPI_Win_lock_all(0, win);
    if (me == 0) measure("rget", rget, argc > 1), measure("compare_and_swap", compare_and_swap, argc > 1);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    MPI_Finalize();
    return 0;
}
