/* What must hold between nodes. It needs at least three PEs, and PE 0 and the last on different nodes. */
#include "check.h"
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { LARGE = 100000 };
static int last;
static long buffer[LARGE], in_statics[LARGE];

static int sockets(void) {
    int count = 0;
    DIR *fds = opendir("/proc/self/fd");
    for (struct dirent *fd; (fd = readdir(fds));) {
        char target[64];
        count += readlinkat(dirfd(fds), fd->d_name, target, sizeof target) > 7 && !memcmp(target, "socket:", 7);
    }
    closedir(fds);
    return count;
}

static void connections_open_on_first_use(void) {
    shmem_ctx_t ctx;
    if (me == 0) {
        const int before = sockets();
        CHECK(!shmem_ctx_create(0, &ctx) && sockets() <= before + pes);
        const int created = sockets();
        CHECK(shmem_ctx_int_g(ctx, &me, last) == last);
        /* Only UCX over TCP has a socket for each context. */
        CHECK(sockets() > created || getenv("FARSIDE_TRANSPORT") || getenv("UCX_NET_DEVICES"));
        shmem_ctx_destroy(ctx);
    }
}

/* After its last operation PE 0 stays out of the library, and the target is never in it. */
static void operations_finish_without_another_call(void) {
    static volatile long count, finished;
    static long lock;
    static uint64_t signal;
    for (long burst = 1, total = 0; burst <= 1000; burst *= 10) {
        total += burst;
        shmem_barrier_all();
        if (me == last) {
            shmem_set_lock(&lock), shmem_clear_lock(&lock);
            for (long i = 0; i < burst; i++) shmem_long_atomic_inc((long *)&count, 0);
            shmem_long_put_signal_nbi(in_statics, buffer, LARGE, &signal, burst, SHMEM_SIGNAL_SET, 0);
        }
        if (me == 0) {
            while (count < total || *(volatile uint64_t *)&signal < (uint64_t)burst) usleep(100);
            CHECK(shmem_long_atomic_swap((long *)&finished, burst, last) == burst / 10);
        }
        while (me == last && finished < burst) usleep(100);
    }
}

static void atomics_from_the_node_and_the_network_agree(void) {
    static long word;
    for (int i = 0; i < 20000; i++) {
        if (i % 100) shmem_long_atomic_add(&word, 2, 0);
        else shmem_long_atomic_fetch_add(&word, 2, 0);
    }
    if (me == 0)
        for (int i = 0; i < 1000000; i++) __atomic_fetch_add(&word, 1, __ATOMIC_RELAXED);
    shmem_barrier_all();
    CHECK(shmem_long_g(&word, 0) == 40000 * pes + 1000000);
}

/* Short and long puts take different paths. A fence must order every combination, signals too. */
static void fences_order_puts_of_every_size(void) {
    static uint64_t signal;
    static long sources[4][LARGE];
    for (long round = 1; round <= 200; round++) {
        long counts[4];
        for (int k = 0; k < 4; k++) counts[k] = draw(2) ? LARGE : 1 + draw(2000);
        for (int k = 0; me == 0 && k < 4; k++) {
            for (long i = 0; i < counts[k]; i++) sources[k][i] = 4 * round + k;
            shmem_long_put_signal_nbi(in_statics, sources[k], counts[k], &signal, 4 * round + k, SHMEM_SIGNAL_SET, last);
            shmem_fence();
        }
        if (me == last) {
            shmem_signal_wait_until(&signal, SHMEM_CMP_GE, 4 * round + 3);
            for (long k = 3, i = 0; k >= 0; k--)
                for (; i < counts[k]; i++) CHECK(in_statics[i] == 4 * round + k);
        }
        shmem_barrier_all();
        CHECK(me != last || signal == 4 * (uint64_t)round + 3);
        shmem_sync_all();
    }
}

/* The blocks lie past what was registered before, and one spans two segments. */
static void long_transfers_follow_the_growing_heap(void) {
    for (long words = LARGE; words <= 100 * LARGE; words *= 10) {
        long *block = shmem_malloc(words * sizeof *block), *own = malloc(words * sizeof *own);
        for (long i = 0; i < words; i++) own[i] = i + me;
        shmem_long_put(block, own, words, next);
        memset(own, 0, words * sizeof *own);
        shmem_barrier_all();
        shmem_long_get_nbi(own, block, words, next);
        shmem_quiet();
        for (long i = 0; i < words; i++) CHECK(own[i] == i + me && block[i] == i + previous);
        free(own);
    }
}

static volatile long sent;

static void *flood(void *ctx) {
    for (; sent < 40000; sent++) shmem_ctx_long_put(ctx, in_statics, buffer, 1000, last);
    shmem_ctx_quiet(ctx);
    return NULL;
}

/* The last PE is stopped while a thread sends it 320 MB. */
static void a_slow_target_holds_up_only_its_own_traffic(void) {
    static int process;
    process = getpid();
    shmem_barrier_all();
    if (me == 0) {
        shmem_ctx_t ctx;
        pthread_t thread;
        CHECK(!shmem_ctx_create(0, &ctx));
        const int target = shmem_ctx_int_g(ctx, &process, last);
        const long before = resident_kib();
        CHECK(!kill(target, SIGSTOP) && !pthread_create(&thread, NULL, flood, ctx));
        for (long seen = -1; seen != sent; usleep(200000)) seen = sent;
        CHECK(sent < 40000 && resident_kib() < before + 32768);
        shmem_long_put(in_statics, buffer, LARGE, 1);
        shmem_quiet();
        CHECK(!kill(target, SIGCONT) && !pthread_join(thread, NULL));
    }
    shmem_barrier_all();
}

int main(void) {
    start_with(SHMEM_THREAD_MULTIPLE);
    last = pes - 1;
    CHECK(pes >= 3 && !(is_near(0) && is_near(last)));
    /* UCX's default SIGSEGV handler must not have been installed. */
    CHECK(signal(SIGSEGV, SIG_DFL) == SIG_DFL);
    shmem_barrier_all();
    connections_open_on_first_use();
    operations_finish_without_another_call();
    atomics_from_the_node_and_the_network_agree();
    fences_order_puts_of_every_size();
    long_transfers_follow_the_growing_heap();
    a_slow_target_holds_up_only_its_own_traffic();
    return finish();
}
