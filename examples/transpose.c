/* Transposes a stream of matrices whose rows are dealt out to the PEs, once with shmem_alltoall and
 * once pipelined on shmem_alltoall_nb, and prints both times.
 *
 * A PE computes its rows of a matrix, the PEs trade blocks, and each checks its rows of the result.
 * The PEs are uneven: they take turns at being slow. A blocking call makes all wait for the slowest,
 * every time. In the pipeline a PE goes on to its next matrices, and the delays average out.
 *
 * Usage: transpose [ROWS ON EACH PE [MATRICES [SLOWDOWN]]] */
#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>

/* Matrices in flight. */
enum { DEPTH = 8 };

static long me, pes, rows, slowdown, wrong, all_wrong;

/* The element of a matrix. Each round of the loop stands for some real work. */
static long element(long matrix, long i, long j, long effort) {
    volatile long value = 0;
    for (long round = 0; round < effort; round++) value = (matrix * 100003 + i) * 100019 + j;
    return value;
}

/* Block `pe` holds the part of this PE's rows that goes to that PE, already transposed. */
static void compute(long *blocks, long matrix) {
    long effort = matrix % pes == me ? 8 * slowdown : 8;
    for (long j = 0; j < rows * pes; j++)
        for (long i = 0; i < rows; i++) blocks[j * rows + i] = element(matrix, me * rows + i, j, effort);
}

static void check(const long *blocks, long matrix) {
    for (long pe = 0; pe < pes; pe++)
        for (long j = 0; j < rows; j++)
            for (long i = 0; i < rows; i++)
                wrong += *blocks++ != element(matrix, pe * rows + i, me * rows + j, 1);
}

int main(int argc, char **argv) {
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes();
    rows = argc > 1 ? atol(argv[1]) : 128, slowdown = argc > 3 ? atol(argv[3]) : 4;
    const long matrices = argc > 2 ? atol(argv[2]) : 400;
    if (rows < 1 || rows > 100000 || matrices < 0 || slowdown < 1 || slowdown > 1000) {
        if (me == 0) fprintf(stderr, "usage: transpose [ROWS ON EACH PE [MATRICES [SLOWDOWN]]]\n");
        shmem_global_exit(2);
    }
    const long block = rows * rows, size = block * pes;
    long *sources = shmem_calloc(DEPTH * size, sizeof(long)), *dests = shmem_calloc(DEPTH * size, sizeof(long));
    if (!sources || !dests) shmem_global_exit(1);

    const double start = shmemx_wtime();
    for (long matrix = 0; matrix < matrices; matrix++) {
        /* A blocking call may write a peer's dest at once, so calls alternate between two buffers. */
        long *dest = dests + matrix % 2 * size;
        compute(sources, matrix);
        shmem_long_alltoall(SHMEM_TEAM_WORLD, dest, sources, block);
        check(dest, matrix);
    }
    shmem_barrier_all();

    const double middle = shmemx_wtime();
    shmem_req_h requests[DEPTH];
    for (long matrix = 0; matrix < matrices + DEPTH; matrix++) {
        const long slot = matrix % DEPTH;
        if (matrix >= DEPTH) {
            if (shmem_req_wait(&requests[slot]) != 0) shmem_global_exit(1);
            check(dests + slot * size, matrix - DEPTH);
        }
        if (matrix < matrices) {
            /* No sync is needed: nobody touches this PE's buffers before it starts the call. */
            compute(sources + slot * size, matrix);
            shmem_long_alltoall_nb(SHMEM_TEAM_WORLD, dests + slot * size, sources + slot * size, block, &requests[slot]);
        }
    }
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &all_wrong, &wrong, 1);

    if (me == 0)
        printf("%ld matrices of side %ld on %ld PEs: blocking %.3f s, pipelined %.3f s, %s\n", matrices, rows * pes, pes,
               middle - start, shmemx_wtime() - middle, all_wrong ? "WRONG" : "correct");
    shmem_finalize();
    return all_wrong != 0;
}
