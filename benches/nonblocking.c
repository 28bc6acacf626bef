/* Nonblocking collectives. Prints "row nanoseconds" for each row named on the command line,
 * and exits non-zero if a row moved the wrong data. A row that ends in _nb is a start and then a wait.
 *
 * With -DMPI it runs the same collectives on an MPI library. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KIB = 1 << 10, MIB = 1 << 20, SAMPLES = 5 };
enum call { BROADCAST, ALLTOALL, REDUCE };
static const double SAMPLE_NS = 15e6;

static int me, npes;
static long *src, *dst[2], tick;

#ifdef MPI
#include <mpi.h>
typedef MPI_Request request_t;
static void begin(void) { MPI_Init(0, 0), MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &npes); }
static void end(void) { MPI_Finalize(); }
static void *allocate(size_t bytes) { return memset(aligned_alloc(4096, bytes), 0, bytes); }
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void share(double *time) { MPI_Bcast(time, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD); }
static void wait_for(request_t *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }
static void collective(enum call call, long *to, size_t n, int root, request_t *request) {
#define EITHER(blocking, nonblocking, ...) \
    (request ? nonblocking(__VA_ARGS__, MPI_COMM_WORLD, request) : blocking(__VA_ARGS__, MPI_COMM_WORLD))
    if (call == BROADCAST) EITHER(MPI_Bcast, MPI_Ibcast, me == root ? src : to, n, MPI_LONG, root);
    if (call == ALLTOALL) EITHER(MPI_Alltoall, MPI_Ialltoall, src, n, MPI_LONG, to, n, MPI_LONG);
    if (call == REDUCE) EITHER(MPI_Allreduce, MPI_Iallreduce, src, to, n, MPI_LONG, MPI_SUM);
}
#else
#include <shmemx.h>
typedef shmem_req_h request_t;
static void begin(void) { shmem_init(), me = shmem_my_pe(), npes = shmem_n_pes(); }
static void end(void) { shmem_finalize(); }
static void *allocate(size_t bytes) { return memset(shmem_align(4096, bytes), 0, bytes); }
static void barrier(void) { shmem_barrier_all(); }
static void share(double *time) { shmem_double_broadcast(SHMEM_TEAM_WORLD, time, time, 1, 0); }
static void wait_for(request_t *request) { shmem_req_wait(request); }
static void collective(enum call call, long *to, size_t n, int root, request_t *request) {
#define EITHER(blocking, nonblocking, ...) \
    (request ? nonblocking(SHMEM_TEAM_WORLD, __VA_ARGS__, request) : blocking(SHMEM_TEAM_WORLD, __VA_ARGS__))
    if (call == BROADCAST) EITHER(shmem_long_broadcast, shmem_long_broadcast_nb, to, src, n, root);
    if (call == ALLTOALL) EITHER(shmem_long_alltoall, shmem_long_alltoall_nb, to, src, n);
    if (call == REDUCE) EITHER(shmem_long_sum_reduce, shmemx_long_sum_reduce_nb, to, src, n);
}
#endif

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

/* What a PE does between the start and the wait. */
enum between { BLOCKING, NOTHING, COMPUTE, SLEEP };
static const double BETWEEN_NS[] = {[COMPUTE] = 60e3, [SLEEP] = 3e6};

static const struct row {
    const char *name;
    enum call call;
    size_t bytes;
    enum between between;
} ROWS[] = {
    {"bcast_8", BROADCAST, 8, BLOCKING},
    {"bcast_8_nb", BROADCAST, 8, NOTHING},
    {"alltoall_8", ALLTOALL, 8, BLOCKING},
    {"alltoall_8_nb", ALLTOALL, 8, NOTHING},
    {"reduce_8", REDUCE, 8, BLOCKING},
    {"reduce_8_nb", REDUCE, 8, NOTHING},
    {"bcast_64k", BROADCAST, 64 * KIB, BLOCKING},
    {"bcast_64k_nb", BROADCAST, 64 * KIB, NOTHING},
    {"alltoall_64k", ALLTOALL, 64 * KIB, BLOCKING},
    {"alltoall_64k_nb", ALLTOALL, 64 * KIB, NOTHING},
    {"reduce_64k", REDUCE, 64 * KIB, BLOCKING},
    {"reduce_64k_nb", REDUCE, 64 * KIB, NOTHING},
    {"bcast_1m", BROADCAST, MIB, BLOCKING},
    {"bcast_1m_nb", BROADCAST, MIB, NOTHING},
    {"alltoall_1m", ALLTOALL, MIB, BLOCKING},
    {"alltoall_1m_nb", ALLTOALL, MIB, NOTHING},
    {"reduce_1m", REDUCE, MIB, BLOCKING},
    {"reduce_1m_nb", REDUCE, MIB, NOTHING},
    /* These leave out the time in between, and so give the time that is not hidden. */
    {"alltoall_1m_computing", ALLTOALL, MIB, COMPUTE},
    {"alltoall_1m_sleeping", ALLTOALL, MIB, SLEEP},
};

/* Runs `rounds` calls, and returns the time that they spent in between. The root rotates, so no PE
 * runs ahead; and calls alternate between two destinations, so one is always ready. */
static double run(const struct row *row, long rounds) {
    const size_t n = row->bytes / sizeof(long);
    double between = 0;
    for (long i = 0; i < rounds; i++) {
        long *to = dst[++tick & 1], root = tick % npes;
        for (int part = 1; part <= (row->call == ALLTOALL ? npes : 1); part++) src[part * n - 1] = tick;
        request_t request;
        collective(row->call, to, n, root, row->between == BLOCKING ? NULL : &request);
        if (row->between >= COMPUTE) {
            const double start = now();
            if (row->between == SLEEP) nanosleep(&(struct timespec){.tv_nsec = BETWEEN_NS[SLEEP]}, NULL);
            double end = now();
            while (end - start < BETWEEN_NS[row->between]) end = now();
            between += end - start;
        }
        if (row->between != BLOCKING) wait_for(&request);
        const long got = to[(row->call == ALLTOALL ? npes : 1) * n - 1];
        if (got != (row->call == REDUCE ? tick * npes : tick) && !(row->call == BROADCAST && me == root)) {
            fprintf(stderr, "PE %d: wrong data in %s\n", me, row->name);
            exit(3);
        }
    }
    return between;
}

/* One timed sample; every PE gets PE 0's time, so all take the same decisions. */
static double sample(const struct row *row, long rounds, double *each) {
    static double elapsed;
    barrier();
    const double start = now(), between = run(row, rounds);
    elapsed = now() - start;
    *each = (elapsed - between) / rounds;
    share(&elapsed);
    return elapsed;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const struct row *row) {
    double each[SAMPLES];
    long rounds = 1;
    while (sample(row, rounds, each) < SAMPLE_NS || sample(row, rounds, each) < SAMPLE_NS) rounds *= 2;
    for (int i = 0; i < SAMPLES; i++) sample(row, rounds, &each[i]);
    qsort(each, SAMPLES, sizeof *each, ascending);
    if (me == 0) printf("%s %.2f\n", row->name, each[SAMPLES / 2]);
}

int main(int argc, char **argv) {
    begin();
    src = allocate((size_t)npes * MIB), dst[0] = allocate((size_t)npes * MIB), dst[1] = allocate((size_t)npes * MIB);
    for (int a = 1; a < argc; a++)
        for (size_t r = 0; r < sizeof ROWS / sizeof *ROWS; r++)
            if (!strcmp(argv[a], ROWS[r].name)) measure(&ROWS[r]);
    end();
    return 0;
}
