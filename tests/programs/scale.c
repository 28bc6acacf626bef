/* What a job of many PEs or nodes costs one PE, in counts. The argument names the case. */
#define _GNU_SOURCE
#include "check.h"
#include <dirent.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static int sockets(void) {
    int count = 0;
    struct stat status;
    DIR *directory = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(directory));)
        count += fstatat(dirfd(directory), entry->d_name, &status, 0) == 0 && S_ISSOCK(status.st_mode);
    closedir(directory);
    return count;
}

/* On 32 nodes, none of these calls has a peer that a barrier has not. Nor has a context. */
static int collectives(void) {
    enum { LONGEST = 32 << 10 };
    start();
    long *source = shmem_calloc(LONGEST, 8), *dest = shmem_calloc(LONGEST, 8);
    int before = sockets();
    for (size_t n = 512; n <= LONGEST; n *= 64) {
        source[n - 1] = me;
        shmem_long_sum_reduce(SHMEM_TEAM_WORLD, dest, source, n);
        CHECK(dest[n - 1] == pes * (pes - 1) / 2);
        shmem_long_sum_inscan(SHMEM_TEAM_WORLD, dest, source, n);
        CHECK(dest[n - 1] == me * (me + 1) / 2);
        for (int root = 0; root < pes; root += 7) {
            shmem_long_broadcast(SHMEM_TEAM_WORLD, dest, source, n, root);
            CHECK(dest[n - 1] == root);
        }
        source[0] = me;
        shmem_long_collect(SHMEM_TEAM_WORLD, dest, source, n / pes);
        CHECK(dest[n / pes * (pes - 1)] == pes - 1);
    }
    for (int i = 0; i < 20; i++) {
        shmem_ctx_t context;
        CHECK(shmem_ctx_create(0, &context) == 0);
        CHECK(shmem_ctx_long_g(context, source, me ^ 1) == (me ^ 1));
    }
    /* Two peers that connect at once may have two sockets for a moment, and each PE may have pinged its neighbours. */
    CHECK(sockets() <= before + 4 && before <= 24);
    shmem_barrier_all();
    return finish();
}

/* One PE updates the heap and the static data of all others, and its node's PEs get few connections. */
static int flood(void) {
    enum { ROUNDS = 200 };
    static long in_statics;
    start();
    long *on_heap = shmem_calloc(2, 8);
    int before = sockets();
    for (long round = 1; me == 1 && round <= ROUNDS; round++)
        for (int pe = 0; pe < pes; pe++) {
            shmem_long_atomic_add(on_heap, round, pe);
            shmem_long_atomic_inc(&in_statics, pe);
            shmem_long_p(on_heap + 1, pe, pe);
        }
    /* The first 27 PEs get theirs directly. */
    CHECK(me != 1 || sockets() <= before + 28);
    shmem_barrier_all();
    CHECK(on_heap[0] == ROUNDS * (ROUNDS + 1) / 2 && on_heap[1] == me && in_statics == ROUNDS);
    return finish();
}

/* A PE that waits for half a second sleeps until it is woken, and looks up only to check that its peers are alive. */
static int sleeps(void) {
    struct rusage before, after;
    start();
    shmem_barrier_all();
    getrusage(RUSAGE_THREAD, &before);
    if (me == 0) usleep(500000);
    shmem_barrier_all();
    getrusage(RUSAGE_THREAD, &after);
    CHECK(after.ru_nvcsw - before.ru_nvcsw < 100);
    return finish();
}

int main(int argc, char **argv) {
#define CASE(name) if (argc > 1 && !strcmp(argv[1], #name)) return name()
    CASE(collectives); CASE(flood); CASE(sleeps);
    return 2;
}
