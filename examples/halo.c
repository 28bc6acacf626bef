/* Heat spreading over a square plate whose edges are held at zero, on any number of PEs.
 *
 * Each PE owns a band of rows. After a step it sends its first and last row to its neighbours with
 * put-with-signal, and a neighbour goes on as soon as that row has arrived. The loop has no barrier.
 *
 * The plate starts as one sine arch in each direction. Every step shrinks that shape by a known
 * factor, so the program can check each point of its answer.
 *
 * Usage: halo [SIDE [STEPS]] */
#include <math.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

enum { ABOVE, BELOW };

/* How many rows the neighbour on each side has sent. */
static uint64_t arrived[2];
static double error, worst_error;

int main(int argc, char **argv) {
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes();
    const long side = argc > 1 ? atol(argv[1]) : 512, steps = argc > 2 ? atol(argv[2]) : 2000;
    if (side < pes || side > 1000000 || steps < 0) {
        if (me == 0) fprintf(stderr, "usage: halo [SIDE [STEPS]], with at least one row for each PE\n");
        shmem_global_exit(2);
    }

    /* A grid is a halo row, this PE's rows, and another halo row. Steps alternate between two. */
    const long first = side * me / pes, rows = side * (me + 1) / pes - first;
    const long rows_above = first - side * (me - 1) / pes, width = side + 2;
    const long cells = (side / pes + 3) * width;
    double *grids = shmem_calloc(2 * cells, sizeof *grids);
    if (!grids) shmem_global_exit(1);

    const double angle = acos(-1) / (side + 1);
    for (long i = 1; i <= rows; i++)
        for (long j = 1; j <= side; j++) grids[i * width + j] = sin((first + i) * angle) * sin(j * angle);

    for (long step = 0; step < steps; step++) {
        double *now = grids + step % 2 * cells, *next = grids + (step + 1) % 2 * cells;
        /* A neighbour is at most one step behind, so it is never reading this grid's halo. */
        if (me > 0)
            shmem_double_put_signal(now + (rows_above + 1) * width, now + width, width,
                                    &arrived[BELOW], 1, SHMEM_SIGNAL_ADD, me - 1);
        if (me < pes - 1)
            shmem_double_put_signal(now, now + rows * width, width, &arrived[ABOVE], 1, SHMEM_SIGNAL_ADD, me + 1);
        if (me > 0) shmem_signal_wait_until(&arrived[ABOVE], SHMEM_CMP_GT, step);
        if (me < pes - 1) shmem_signal_wait_until(&arrived[BELOW], SHMEM_CMP_GT, step);

        for (long i = 1; i <= rows; i++)
            for (long at = i * width + 1; at <= i * width + side; at++)
                next[at] = (now[at - width] + now[at + width] + now[at - 1] + now[at + 1]) / 4;
        /* A signal covers only its own row, so the next step's signal must not overtake this step's. */
        shmem_fence();
    }

    const double *result = grids + steps % 2 * cells, height = pow(cos(angle), steps);
    for (long i = 1; i <= rows; i++)
        for (long j = 1; j <= side; j++) {
            double off = fabs(result[i * width + j] - height * sin((first + i) * angle) * sin(j * angle));
            error = isnan(off) ? INFINITY : fmax(error, off);
        }
    shmem_double_max_reduce(SHMEM_TEAM_WORLD, &worst_error, &error, 1);

    const int is_right = worst_error < 1e-9;
    if (me == 0)
        printf("%ld x %ld points, %ld steps, %d PEs: largest error %.1e, %s\n", side, side, steps, pes,
               worst_error, is_right ? "correct" : "WRONG");
    shmem_free(grids);
    shmem_finalize();
    return !is_right;
}
