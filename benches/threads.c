/* Message rates of threads. Prints "row nanoseconds" for each row named on the
 * command line, and exits non-zero if a row moved the wrong data.
 *
 * The threads of PE 0 update PE 1, each in its own words and on its own
 * context. A figure is the elapsed time divided by the updates of all threads,
 * so it halves if two threads go twice as fast as one. */
#define _GNU_SOURCE
#include <pthread.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_THREADS = 4, WINDOW = 512, SAMPLES = 5 };
static const double SAMPLE_NS = 30e6;

static const struct row {
    const char *name;
    int threads;
    long options;
} ROWS[] = {
    {"rate_1_private", 1, SHMEM_CTX_PRIVATE},
    {"rate_2_private", 2, SHMEM_CTX_PRIVATE},
    {"rate_4_private", 4, SHMEM_CTX_PRIVATE},
    {"rate_1_shared", 1, 0},
    {"rate_2_shared", 2, 0},
    {"rate_4_shared", 4, 0},
};

static int me, target;
static long *cells, *elapsed;

struct job {
    pthread_t thread;
    long *cells, options, windows;
};

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

static void expect(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "PE %d: %s\n", me, what);
    shmem_global_exit(3);
}

static void *update(void *argument) {
    const struct job *job = argument;
    shmem_ctx_t ctx;
    expect(shmem_ctx_create(job->options, &ctx) == 0, "shmem_ctx_create failed");
    for (long window = 0; window < job->windows; window++)
        for (int k = 0; k < WINDOW; k++) shmem_ctx_long_atomic_add(ctx, job->cells + k, 1, target);
    shmem_ctx_quiet(ctx);
    shmem_ctx_destroy(ctx);
    return NULL;
}

/* One timed sample; every PE gets PE 0's time, so all take the same decisions. */
static double sample(const struct row *row, long windows) {
    struct job jobs[MOST_THREADS];
    memset(cells, 0, MOST_THREADS * WINDOW * sizeof *cells);
    shmem_barrier_all();
    if (me == 0) {
        double start = now();
        for (int t = 0; t < row->threads; t++) {
            jobs[t] = (struct job){.cells = cells + t * WINDOW, .options = row->options, .windows = windows};
            expect(pthread_create(&jobs[t].thread, NULL, update, &jobs[t]) == 0, "no thread");
        }
        for (int t = 0; t < row->threads; t++) pthread_join(jobs[t].thread, NULL);
        long time = now() - start;
        for (int pe = 0; pe < shmem_n_pes(); pe++) shmem_long_p(elapsed, time, pe);
    }
    shmem_barrier_all();
    for (int k = 0; me == target && k < row->threads * WINDOW; k++)
        expect(cells[k] == windows, "an update is missing");
    return *elapsed;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const struct row *row) {
    double each[SAMPLES];
    long windows = 1;
    while (sample(row, windows) < SAMPLE_NS || sample(row, windows) < SAMPLE_NS) windows *= 2;
    for (int i = 0; i < SAMPLES; i++) each[i] = sample(row, windows) / (windows * WINDOW * row->threads);
    qsort(each, SAMPLES, sizeof *each, ascending);
    if (me == 0) printf("%s %.2f\n", row->name, each[SAMPLES / 2]);
    fflush(stdout);
}

int main(int argc, char **argv) {
    int provided;
    shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided);
    me = shmem_my_pe(), target = 1 % shmem_n_pes();
    expect(provided == SHMEM_THREAD_MULTIPLE, "the library lacks SHMEM_THREAD_MULTIPLE");
    cells = shmem_malloc(MOST_THREADS * WINDOW * sizeof *cells);
    elapsed = shmem_malloc(sizeof *elapsed);
    for (int a = 1; a < argc; a++)
        for (size_t r = 0; r < sizeof ROWS / sizeof *ROWS; r++)
            if (!strcmp(argv[a], ROWS[r].name)) measure(&ROWS[r]);
    shmem_finalize();
    return 0;
}
