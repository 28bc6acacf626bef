/* A halo exchange round a ring of MPI ranks, once with post/start/complete/wait and once with notified puts.
 *
 *     mpicc -O2 notify.c $(pkg-config --cflags --libs farside-mpi) -o notify
 *     mpiexec -n 4 ./notify [WORDS [STEPS]]
 *
 * With -DPLAIN it has only the first form, and needs no Farside. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#ifndef PLAIN
#include <farside_mpi.h>
#endif

static int words, neighbours[2], wrong;
static long *edge, *halos; /* Two steps' halos, each from two sides. */
static MPI_Win win;
static MPI_Group both;

static MPI_Aint slot(long step, int side) { return (step % 2 * 2 + side) * words; }

/* Each step costs a message that says "ready", and one that says "done". */
static void with_epochs(long step) {
    MPI_Win_post(both, 0, win);
    MPI_Win_start(both, 0, win);
    for (int side = 0; side < 2; side++)
        MPI_Put(edge, words, MPI_LONG, neighbours[side], slot(step, 1 - side), words, MPI_LONG, win);
    MPI_Win_complete(win);
    MPI_Win_wait(win);
}

#ifndef PLAIN
/* The put itself says "done". A neighbour that has sent the last step has finished with the step before. */
static void with_notifications(long step) {
    for (int side = 0; side < 2; side++)
        MPIX_Put_notify(edge, words, MPI_LONG, neighbours[side], slot(step, 1 - side), words, MPI_LONG, 1 - side, win);
    for (int side = 0; side < 2; side++) MPIX_Win_wait_notify(win, side, step);
    MPI_Win_flush_local_all(win);
}
#endif

static void measure(const char *name, void (*exchange)(long), long steps, int me) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (long step = 1; step <= steps; step++) {
        edge[0] = edge[words - 1] = step * 1000 + me;
        exchange(step);
        for (int side = 0; side < 2; side++) {
            const long *halo = halos + slot(step, side), wanted = step * 1000 + neighbours[side];
            wrong |= halo[0] != wanted || halo[words - 1] != wanted;
        }
    }
    if (me == 0) printf("%s: %.3f us a step\n", name, (MPI_Wtime() - start) / steps * 1e6);
}

int main(int argc, char **argv) {
    int me, ranks;
    MPI_Group all;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    words = argc > 1 ? atoi(argv[1]) : 8;
    const long steps = argc > 2 ? atol(argv[2]) : 20000;
    if (words < 1 || steps < 1) {
        fputs("WORDS and STEPS must be at least 1\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    neighbours[0] = (me + ranks - 1) % ranks, neighbours[1] = (me + 1) % ranks;
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Group_incl(all, ranks > 2 ? 2 : 1, neighbours, &both);
    edge = calloc(words, sizeof *edge);
    MPI_Win_allocate(4 * sizeof *halos * words, sizeof *halos, MPI_INFO_NULL, MPI_COMM_WORLD, &halos, &win);

    measure("post/start/complete/wait", with_epochs, steps, me);
#ifndef PLAIN
    MPIX_Win_set_num_notify(win, MPI_INFO_NULL, 2);
    MPI_Win_lock_all(0, win);
    measure("notified puts", with_notifications, steps, me);
    MPI_Win_unlock_all(win);
#endif

    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    if (me == 0) puts(wrong ? "wrong" : "correct");
    MPI_Win_free(&win);
    MPI_Group_free(&both), MPI_Group_free(&all), free(edge);
    MPI_Finalize();
    return wrong;
}
