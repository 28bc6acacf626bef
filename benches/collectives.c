/* Portable OpenSHMEM benchmark of blocking collectives, for any number of PEs. Prints "row nanoseconds" for each row that
 * is named, and ends the job on wrong data. A row's size is what one PE contributes; in an alltoall, to each PE.
 * -DNO_TEAMS uses active sets, for libraries older than OpenSHMEM 1.5.
 *
 * Each call is followed by the next with no barrier, as teams allow. Active sets must not reuse a pSync that soon, so
 * each call has its own. A broadcast's root changes with each call, so that it cannot run ahead. */
#include <shmem.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MOST_CALLS = 100, LONGEST = 256 << 10 };
static int me, npes;
static long *source, *dest;

#ifdef NO_TEAMS
static long sync_arrays[MOST_CALLS][SHMEM_SYNC_SIZE], work[2][LONGEST / 8];
#define SET 0, 0, npes
#define BROADCAST(n, root) shmem_broadcast64(dest, source, n, root, SET, sync_arrays[call])
#define REDUCE(n) shmem_long_sum_to_all(dest, source, n, SET, work[call % 2], sync_arrays[call])
#define MOVE(name, n) shmem_##name##64(dest, source, n, SET, sync_arrays[call])
#else
#define BROADCAST(n, root) shmem_long_broadcast(SHMEM_TEAM_WORLD, dest, source, n, root)
#define REDUCE(n) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, dest, source, n)
#define MOVE(name, n) shmem_long_##name(SHMEM_TEAM_WORLD, dest, source, n)
#endif

/* Each makes call number `call` on `n` words, and returns whether the last word that it should fill is right. */
static int barrier(int call, size_t n) { (void)call, (void)n, shmem_barrier_all(); return 1; }
static int broadcast(int call, size_t n) { BROADCAST(n, call % npes); return call % npes == me || dest[n - 1] > 0; }
static int reduce(int call, size_t n) { (void)call, REDUCE(n); return dest[n - 1] == npes * (npes + 1L) / 2; }
static int fcollect(int call, size_t n) { (void)call, MOVE(fcollect, n); return dest[npes * n - 1] == npes; }
static int collect(int call, size_t n) { (void)call, MOVE(collect, n); return dest[npes * n - 1] == npes; }
static int alltoall(int call, size_t n) { (void)call, MOVE(alltoall, n); return dest[npes * n - 1] == npes; }

static const struct row {
    const char *name;
    int (*call)(int, size_t);
    size_t bytes;
    int calls;
} ROWS[] = {
    {"barrier", barrier, 0, 100},
    {"bcast_8", broadcast, 8, 100},
    {"bcast_4k", broadcast, 4 << 10, 100},
    {"bcast_256k", broadcast, LONGEST, 32},
    {"reduce_8", reduce, 8, 100},
    {"reduce_4k", reduce, 4 << 10, 100},
    {"reduce_256k", reduce, LONGEST, 10},
    {"fcollect_8", fcollect, 8, 100},
    {"fcollect_4k", fcollect, 4 << 10, 20},
    {"fcollect_256k", fcollect, LONGEST, 2},
    {"collect_8", collect, 8, 50},
    {"collect_4k", collect, 4 << 10, 20},
    {"collect_256k", collect, LONGEST, 2},
    {"alltoall_8", alltoall, 8, 50},
    {"alltoall_4k", alltoall, 4 << 10, 20},
    {"alltoall_256k", alltoall, LONGEST, 2},
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* The first pass opens the connections. */
static void measure(const struct row *row) {
    double start = 0;
    memset(dest, 0, npes * row->bytes);
    for (int pass = 0; pass < 2; pass++) {
        shmem_barrier_all();
        start = now();
        for (int call = 0; call < row->calls; call++)
            if (!row->call(call, row->bytes / 8)) {
                fprintf(stderr, "%s: wrong data on PE %d\n", row->name, me);
                shmem_global_exit(3);
            }
        shmem_barrier_all();
    }
    if (me == 0) printf("%s %.1f\n", row->name, (now() - start) / row->calls);
}

int main(int argc, char **argv) {
#ifdef NO_TEAMS
    for (int i = 0; i < MOST_CALLS * SHMEM_SYNC_SIZE; i++) sync_arrays[i / SHMEM_SYNC_SIZE][i % SHMEM_SYNC_SIZE] = SHMEM_SYNC_VALUE;
#endif
    shmem_init();
    me = shmem_my_pe(), npes = shmem_n_pes();
    source = shmem_malloc((size_t)npes * LONGEST), dest = shmem_malloc((size_t)npes * LONGEST);
    if (!source || !dest) shmem_global_exit(2);
    for (size_t i = 0; i < (size_t)npes * LONGEST / 8; i++) source[i] = me + 1;
    for (int a = 1; a < argc; a++)
        for (size_t r = 0; r < sizeof ROWS / sizeof *ROWS; r++)
            if (!strcmp(argv[a], ROWS[r].name)) measure(&ROWS[r]);
    shmem_finalize();
    return 0;
}
