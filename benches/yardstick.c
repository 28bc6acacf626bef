/* Portable OpenSHMEM benchmark. Prints "row nanoseconds" for each row named
 * on the command line, and exits non-zero if a row moved the wrong data.
 * After --paired, on 2 PEs of a node, the unit is a hundredth of a bare hop: see measure_paired.
 * For ROW=N it runs N rounds once, and prints "row operations".
 *
 * -DNO_TEAMS and -DNO_SIGNAL select the 1.4 spelling of the same work, for
 * libraries that lack teams or put-with-signal. */
#define _GNU_SOURCE
/* Every row has one signature, whether or not it needs a length. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <shmem.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KIB = 1 << 10, MIB = 1 << 20, BUFFER = 32 * MIB, WINDOW = 512, SAMPLES = 5 };
static const double SAMPLE_NS = 15e6;

static int me, npes, next;
static char *src, *dst;
static long *flag, *counter, *lock, *verdict;
static uint64_t *sig;
static long tick; /* grows in step on every PE, so flags never need a reset */
static long static_cells[WINDOW];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

static void expect(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "PE %d: wrong data in %s\n", me, what);
    shmem_global_exit(3);
}

#ifdef NO_SIGNAL
static void send(size_t bytes, int pe) {
    shmem_putmem(dst, src, bytes, pe);
    shmem_fence();
    shmem_long_atomic_set((long *)sig, tick, pe);
}
static void receive(void) { shmem_long_wait_until((long *)sig, SHMEM_CMP_GE, tick); }
#else
static void send(size_t bytes, int pe) {
    shmem_putmem_signal(dst, src, bytes, sig, tick, SHMEM_SIGNAL_SET, pe);
}
static void receive(void) { shmem_signal_wait_until(sig, SHMEM_CMP_GE, tick); }
#endif

#ifdef NO_TEAMS
static long *psync[2];
static double *pwrk[2];
static void sum(double *to, double *from, size_t n) {
    shmem_double_sum_to_all(to, from, n, 0, 0, npes, pwrk[tick & 1], psync[tick & 1]);
}
static void broadcast(long *to, long *from, size_t n, int root) {
    shmem_broadcast64(to, from, n, root, 0, 0, npes, psync[tick & 1]);
}
static void alltoall(long *to, long *from, size_t n) {
    shmem_alltoall64(to, from, n, 0, 0, npes, psync[tick & 1]);
}
#else
static void sum(double *to, double *from, size_t n) {
    shmem_double_sum_reduce(SHMEM_TEAM_WORLD, to, from, n);
}
static void broadcast(long *to, long *from, size_t n, int root) {
    shmem_long_broadcast(SHMEM_TEAM_WORLD, to, from, n, root);
}
static void alltoall(long *to, long *from, size_t n) {
    shmem_long_alltoall(SHMEM_TEAM_WORLD, to, from, n);
}
#endif

/* Collectives alternate between two destinations, so one is always ready. */
static void *spare(void) { return dst + (tick & 1) * (BUFFER / 2); }

/* Each row runs `n` rounds on every PE and returns the operations to divide by. */

static long flag_ring(long n, size_t bytes) {
    for (long i = 0; i < n; i++) {
        tick++;
        if (me == 0) shmem_long_p(flag, tick, next);
        shmem_long_wait_until(flag, SHMEM_CMP_GE, tick);
        if (me != 0) shmem_long_p(flag, tick, next);
    }
    return n * npes;
}

static long signal_ring(long n, size_t bytes) {
    size_t last = bytes / sizeof(long) - 1;
    for (long i = 0; i < n; i++) {
        ((long *)src)[last] = ++tick;
        if (me == 0) send(bytes, next);
        receive();
        expect(((long *)dst)[last] == tick, "signal_ring");
        if (me != 0) send(bytes, next);
    }
    return n * npes;
}

static long store_window(long *cells, long n, int fenced) {
    long first = tick + 1;
    tick += n;
    for (long value = first; me == 0 && value <= tick; value++) {
        for (int k = 0; k < WINDOW; k++) {
            shmem_long_p(cells + k, value, next);
            if (fenced) shmem_fence();
        }
        shmem_quiet();
    }
    shmem_barrier_all();
    if (me == 1) expect(cells[0] == tick && cells[WINDOW - 1] == tick, "store_window");
    return n * WINDOW;
}
static long p_heap(long n, size_t bytes) { return store_window((long *)dst, n, 0); }
static long p_static(long n, size_t bytes) { return store_window(static_cells, n, 0); }
static long p_fence(long n, size_t bytes) { return store_window((long *)dst, n, 1); }

static long put(long n, size_t bytes) {
    size_t last = bytes / sizeof(long) - 1;
    for (long i = 0; i < n; i++) {
        ((long *)src)[last] = ++tick;
        if (me != 0) continue;
        shmem_putmem(dst, src, bytes, next);
        shmem_quiet();
    }
    shmem_barrier_all();
    if (me == 1) expect(((long *)dst)[last] == tick, "put");
    return n;
}

static long iput(long n, size_t bytes) {
    size_t count = bytes / sizeof(long);
    for (long i = 0; i < n; i++) {
        ((long *)src)[count - 1] = ++tick;
        if (me != 0) continue;
        shmem_long_iput((long *)dst, (long *)src, 2, 1, count, next);
        shmem_quiet();
    }
    shmem_barrier_all();
    if (me == 1) expect(((long *)dst)[2 * (count - 1)] == tick, "iput");
    return n;
}

static long get(long n, size_t bytes) {
    long total = 0;
    *counter = me;
    shmem_barrier_all();
    for (long i = 0; me == 0 && i < n; i++) total += shmem_long_g(counter, next);
    if (me == 0) expect(total == n * next, "get");
    return n;
}

static long fetch_add(long n, size_t bytes) {
    *counter = 0;
    shmem_barrier_all();
    for (long i = 0; me == 0 && i < n; i++)
        expect(shmem_long_atomic_fetch_add(counter, 1, next) == i, "fetch_add");
    return n;
}

/* Random increments of a distributed table, as in a histogram or GUPS. */
static long histogram(long n, size_t bytes) {
    long *table = (long *)dst, cells = bytes / sizeof(long);
    uint64_t x = 0x9e3779b97f4a7c15u * (me + 1);
    long before = table[0];
    shmem_barrier_all();
    for (long i = 0; i < n * WINDOW; i++) {
        x = x * 6364136223846793005u + 1442695040888963407u;
        long cell = (x >> 20) & (cells - 1);
        shmem_long_atomic_add(table + (cell ? cell : 1), 1, ((x >> 48) * npes) >> 16);
    }
    shmem_long_atomic_add(table, 1, next);
    shmem_barrier_all();
    expect(table[0] == before + 1, "histogram");
    return n * WINDOW;
}

/* The same in a session, with a library that has them. */
static long histogram_batch(long n, size_t bytes) {
#ifdef SHMEM_CTX_SESSION_BATCH
    long *table = (long *)dst, cells = bytes / sizeof(long);
    uint64_t x = 0x9e3779b97f4a7c15u * (me + 1);
    long before = table[0];
    shmem_ctx_t ctx;
    expect(shmem_ctx_create(0, &ctx) == 0, "shmem_ctx_create");
    shmem_barrier_all();
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    for (long i = 0; i < n * WINDOW; i++) {
        x = x * 6364136223846793005u + 1442695040888963407u;
        long cell = (x >> 20) & (cells - 1);
        shmem_ctx_long_atomic_add(ctx, table + (cell ? cell : 1), 1, ((x >> 48) * npes) >> 16);
    }
    shmem_ctx_long_atomic_add(ctx, table, 1, next);
    shmem_ctx_session_stop(ctx);
    shmem_ctx_destroy(ctx);
    shmem_barrier_all();
    expect(table[0] == before + 1, "histogram_batch");
    return n * WINDOW;
#else
    return histogram(n, bytes);
#endif
}

static long barrier(long n, size_t bytes) {
    for (long i = 0; i < n; i++) shmem_barrier_all();
    return n;
}

static long reduce(long n, size_t bytes) {
    size_t count = bytes / sizeof(double);
    for (long i = 0; i < n; i++) {
        double *to = (tick++, spare()), *from = (double *)src + (tick & 1) * count;
        from[count - 1] = tick + me;
        sum(to, from, count);
        expect(to[count - 1] == (double)tick * npes + npes * (npes - 1) / 2, "reduce");
    }
    return n;
}

/* The root rotates, so no PE runs ahead and the row measures latency. */
static long bcast(long n, size_t bytes) {
    size_t count = bytes / sizeof(long);
    for (long i = 0; i < n; i++) {
        long *to = (tick++, spare());
        int root = tick % npes;
        ((long *)src)[count - 1] = tick;
        broadcast(to, (long *)src, count, root);
        if (me != root) expect(to[count - 1] == tick, "bcast");
    }
    return n;
}

static long exchange(long n, size_t bytes) {
    size_t count = bytes / sizeof(long);
    for (long i = 0; i < n; i++) {
        long *to = (tick++, spare());
        for (int pe = 0; pe < npes; pe++) ((long *)src)[pe * count] = tick + me;
        alltoall(to, (long *)src, count);
        expect(to[next * count] == tick + next, "exchange");
    }
    return n;
}

static long locked_increment(long n, size_t bytes) {
    *counter = 0;
    shmem_barrier_all();
    for (long i = 0; i < n; i++) {
        shmem_set_lock(lock);
        shmem_long_p(counter, shmem_long_g(counter, 0) + 1, 0);
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    if (me == 0) expect(*counter == n * npes, "locked_increment");
    return n * npes;
}

static const struct row {
    const char *name;
    long (*run)(long n, size_t bytes);
    size_t bytes;
} ROWS[] = {
    {"flag_hop", flag_ring, 8},
    {"signal_hop_8", signal_ring, 8},
    {"signal_hop_64k", signal_ring, 64 * KIB},
    {"p", p_heap, 8},
    {"p_static", p_static, 8},
    {"p_fence", p_fence, 8},
    {"g", get, 8},
    {"put_64", put, 64},
    {"put_1m", put, MIB},
    {"put_32m", put, BUFFER},
    {"iput_8k", iput, 8 * KIB},
    {"fetch_add", fetch_add, 8},
    {"histogram", histogram, BUFFER},
    {"histogram_batch", histogram_batch, BUFFER},
    {"lock", locked_increment, 8},
    {"barrier", barrier, 0},
    {"reduce_8", reduce, 8},
    {"reduce_1m", reduce, MIB},
    {"bcast_8", bcast, 8},
    {"bcast_1m", bcast, MIB},
    {"alltoall_64k", exchange, 64 * KIB},
};

/* One timed sample; every PE gets PE 0's time, so all take the same decisions. */
static double sample(const struct row *row, long n, long *ops) {
    shmem_barrier_all();
    double start = now();
    *ops = row->run(n, row->bytes);
    shmem_barrier_all();
    long elapsed = now() - start;
    for (int pe = 0; me == 0 && pe < npes; pe++) shmem_long_p(verdict, elapsed, pe);
    shmem_barrier_all();
    return *verdict;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const struct row *row) {
    double each[SAMPLES];
    long n = 1, ops;
    sample(row, n, &ops);
    while (sample(row, n, &ops) < SAMPLE_NS || sample(row, n, &ops) < SAMPLE_NS) n *= 2;
    for (int i = 0; i < SAMPLES; i++) {
        each[i] = sample(row, n, &ops);
        each[i] /= ops;
    }
    qsort(each, SAMPLES, sizeof *each, ascending);
    if (me == 0) printf("%s %.2f\n", row->name, each[SAMPLES / 2]);
    fflush(stdout);
}

/* Passes a flag round with plain loads and stores. */
static long bare_hop(long n, size_t bytes) {
    volatile long *mine = flag, *theirs = shmem_ptr(flag, next);
    expect(theirs != NULL, "shmem_ptr");
    for (long i = 0; i < n; i++) {
        tick++;
        if (me == 0) *theirs = tick;
        while (*mine < tick) {}
        if (me != 0) *theirs = tick;
    }
    return n * npes;
}

static double time_each(const struct row *row) {
    long ops;
    double elapsed = sample(row, 1000, &ops);
    return elapsed / ops;
}

static void *zeroed(size_t bytes) {
    void *block = shmem_align(4096, bytes);
    expect(block != NULL, "shmem_align");
    return memset(block, 0, bytes);
}

/* A host moves virtual CPUs near each other and far apart, and the latency between far ones hides a library's own cost.
 * So each short sample lies between two of the bare hop. Those with the fastest hops are kept, and divided by them.
 * A word's address matters too, since it may share a place in the cache with a buffer. So each sample has other words. */
static void measure_paired(const struct row *row) {
    enum { TRIES = 2000, KEPT = 100, PLACES = 64, PAGE = 4096 };
    static struct { double hop, ratio; } tries[TRIES];
    const struct row bare = {"bare", bare_hop, 8};
    double ratios[KEPT], before = time_each(&bare);
    char *pages = zeroed(3 * PLACES * PAGE);
    for (int i = 0; i < TRIES; i++) {
        char *place = pages + i % PLACES * 3 * PAGE;
        flag = (void *)place, sig = (void *)(place + PAGE), lock = (void *)(place + 2 * PAGE);
        double own = time_each(row), after = time_each(&bare);
        tries[i].hop = before > after ? before : after, tries[i].ratio = 2 * own / (before + after);
        before = after;
    }
    qsort(tries, TRIES, sizeof *tries, ascending);
    for (int i = 0; i < KEPT; i++) ratios[i] = tries[i].ratio;
    qsort(ratios, KEPT, sizeof *ratios, ascending);
    if (me == 0) printf("%s %.1f\n", row->name, 100 * ratios[KEPT / 2]);
}

static void repeat(const struct row *row, long n) {
    long ops;
    sample(row, n, &ops);
    if (me == 0) printf("%s %ld\n", row->name, ops);
}

int main(int argc, char **argv) {
    shmem_init();
    me = shmem_my_pe(), npes = shmem_n_pes(), next = (me + 1) % npes;
    if (argc > 1) { /* with no rows, the run measures launch and teardown alone */
        src = zeroed(BUFFER), dst = zeroed(BUFFER);
        flag = zeroed(8), counter = zeroed(8), lock = zeroed(8), verdict = zeroed(8), sig = zeroed(8);
#ifdef NO_TEAMS
        for (int i = 0; i < 2; i++) {
            psync[i] = zeroed(SHMEM_SYNC_SIZE * sizeof(long));
            for (int k = 0; k < SHMEM_SYNC_SIZE; k++) psync[i][k] = SHMEM_SYNC_VALUE;
            pwrk[i] = zeroed(MIB);
        }
#endif
    }
    for (int a = 1; a < argc; a++)
        for (size_t r = 0; r < sizeof ROWS / sizeof *ROWS; r++) {
            size_t length = strlen(ROWS[r].name);
            if (strncmp(argv[a], ROWS[r].name, length)) continue;
            if (argv[a][length] == 0) (strcmp(argv[1], "--paired") ? measure : measure_paired)(&ROWS[r]);
            if (argv[a][length] == '=') repeat(&ROWS[r], atol(argv[a] + length + 1));
        }
    shmem_finalize();
    return 0;
}
