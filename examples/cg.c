/* Conjugate gradients in the pipelined form of Ghysels and Vanroose, whose one reduction in each
 * iteration can run during the product with the matrix. It solves the same system twice, with a
 * blocking reduction and with a hidden one, and prints both times.
 *
 * The matrix is banded, and its rows are dealt out to the PEs. Neighbours read each other's edges by
 * put-with-signal, and a PE needs them only at the end of its product. The PEs are uneven: they take
 * turns at being slow. A blocking reduction makes all wait for the slowest in every iteration.
 *
 * Usage: cg [ROWS ON EACH PE [SLOWDOWN]] */
#include <math.h>
#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Row i has DIAGONAL at i, and -1 at the BAND places on each side. */
enum { BAND = 16, MOST_ITERATIONS = 5000, VECTORS = 7 };
static const double DIAGONAL = 2 * BAND + 0.01;

static long me, pes, rows, slowdown, products;
/* The edges received from the previous and the next PE, double-buffered across products. */
static double edges[2][2][BAND], dots[2], sums[2], error, worst_error;
static uint64_t arrived[2][2];

static double row_times(const double *v, long i) {
    double sum = (DIAGONAL + 1) * v[i];
    for (long j = i - BAND; j <= i + BAND; j++) sum -= v[j];
    return sum;
}

/* out = A v. There is room for an edge on each side of v. */
static void multiply(double *out, double *v) {
    const long turn = products % 2, count = products / 2 + 1, repeats = products % pes == me ? slowdown : 1;
    products++;
    if (me > 0) shmem_double_put_signal(edges[turn][1], v, BAND, &arrived[turn][1], count, SHMEM_SIGNAL_SET, me - 1);
    if (me < pes - 1)
        shmem_double_put_signal(edges[turn][0], v + rows - BAND, BAND, &arrived[turn][0], count, SHMEM_SIGNAL_SET, me + 1);
    for (long repeat = 0; repeat < repeats; repeat++)
        for (long i = BAND; i < rows - BAND; i++) ((volatile double *)out)[i] = row_times(v, i);

    if (me > 0) shmem_signal_wait_until(&arrived[turn][0], SHMEM_CMP_GE, count);
    if (me < pes - 1) shmem_signal_wait_until(&arrived[turn][1], SHMEM_CMP_GE, count);
    memcpy(v - BAND, edges[turn][0], sizeof edges[turn][0]);
    memcpy(v + rows, edges[turn][1], sizeof edges[turn][1]);
    for (long i = 0; i < BAND; i++) out[i] = row_times(v, i), out[rows - 1 - i] = row_times(v, rows - 1 - i);
}

static double answer(long i) { return sin(0.37 * (me * rows + i)) + 1; }

/* Solves A x = A answer, and returns the iterations. */
static int solve(double *space, int hides_reduction) {
    const long room = rows + 2 * BAND;
    memset(space, 0, VECTORS * room * sizeof *space);
    double *x = space + BAND, *r = x + room, *w = r + room, *q = w + room, *z = q + room, *s = z + room, *p = s + room;
    for (long i = 0; i < rows; i++) q[i] = answer(i);
    multiply(r, q);
    multiply(w, r);

    double first = 0, gamma = 0, alpha = 0;
    int iteration = 0;
    for (; iteration < MOST_ITERATIONS; iteration++) {
        double rr = 0, wr = 0;
        for (long i = 0; i < rows; i++) rr += r[i] * r[i], wr += w[i] * r[i];
        dots[0] = rr, dots[1] = wr;
        shmem_req_h request;
        if (hides_reduction) shmemx_double_sum_reduce_nb(SHMEM_TEAM_WORLD, sums, dots, 2, &request);
        else shmem_double_sum_reduce(SHMEM_TEAM_WORLD, sums, dots, 2);
        multiply(q, w);
        if (hides_reduction && shmem_req_wait(&request) != 0) shmem_global_exit(1);

        if (iteration == 0) first = sums[0];
        if (sums[0] <= 1e-20 * first) break;
        const double beta = iteration ? sums[0] / gamma : 0;
        gamma = sums[0];
        alpha = gamma / (iteration ? sums[1] - beta * gamma / alpha : sums[1]);
        for (long i = 0; i < rows; i++) {
            z[i] = q[i] + beta * z[i], s[i] = w[i] + beta * s[i], p[i] = r[i] + beta * p[i];
            x[i] += alpha * p[i], r[i] -= alpha * s[i], w[i] -= alpha * z[i];
        }
    }
    for (long i = 0; i < rows; i++) error = isnan(x[i]) ? INFINITY : fmax(error, fabs(x[i] - answer(i)));
    return iteration;
}

int main(int argc, char **argv) {
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes();
    rows = argc > 1 ? atol(argv[1]) : 50000, slowdown = argc > 2 ? atol(argv[2]) : 2;
    if (rows < 2 * BAND || rows > 1000000000 || slowdown < 1) {
        if (me == 0) fprintf(stderr, "usage: cg [ROWS ON EACH PE [SLOWDOWN]], with at least %d rows\n", 2 * BAND);
        shmem_global_exit(2);
    }
    double *space = shmem_calloc(VECTORS * (rows + 2 * BAND), sizeof *space), seconds[2];
    if (!space) shmem_global_exit(1);

    int iterations[2];
    for (int hides = 0; hides < 2; hides++) {
        const double start = shmemx_wtime();
        iterations[hides] = solve(space, hides);
        shmem_double_max_reduce(SHMEM_TEAM_WORLD, &worst_error, &error, 1);
        seconds[hides] = shmemx_wtime() - start;
    }
    const int is_right = worst_error < 1e-5 && iterations[0] == iterations[1];
    if (me == 0)
        printf("%ld rows on %ld PEs, %d iterations: blocking %.3f s, hidden %.3f s, largest error %.1e, %s\n", rows * pes,
               pes, iterations[1], seconds[0], seconds[1], worst_error, is_right ? "correct" : "WRONG");
    shmem_finalize();
    return !is_right;
}
