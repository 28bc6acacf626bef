/* The collectives that move data, on teams and on active sets. */
#include "check.h"

enum { MOST = 700, UNTOUCHED = 111 };
static void *dest_bytes, *source_bytes;
static long psync[SHMEM_SYNC_SIZE];
/* The PEs under test, both as a team and as an active set. */
static shmem_team_t team;
static int rank, size, first, log_stride;
#define SET first, log_stride, size, psync

#define VALUE(rank, i) (int)(((rank) * 17 + (i)) % 100)

/* `call` fills the first `len` of `dest` with `expected`, an expression of `i`. */
#define FILLS(T, len, call, expected) { \
    T *dest = dest_bytes, *source = source_bytes; \
    for (size_t i = 0; i < 3 * count * size + 2 * size * size; i++) source[i] = (T)VALUE(rank, i), dest[i] = UNTOUCHED; \
    shmem_team_sync(team); \
    call; \
    source[0] = 0; \
    for (size_t i = 0; i <= (len); i++) CHECK(dest[i] == (T)(i == (len) ? UNTOUCHED : (expected))); \
    shmem_team_sync(team); \
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) CHECK(psync[i] == SHMEM_SYNC_VALUE); \
}

/* In a collect, rank r gives this many, and rank 1 none. */
static size_t share(int r, size_t count) { return r == 1 ? 0 : count + r; }
static size_t shares(size_t count) {
    size_t total = 0;
    for (int r = 0; r < size; r++) total += share(r, count);
    return total;
}
static int collected(size_t i, size_t count) {
    int r = 0;
    while (i >= share(r, count)) i -= share(r++, count);
    return VALUE(r, i);
}

#define ON_TEAM(routine, ...) CHECK(routine(team, __VA_ARGS__) == 0)
#define ON_SET(routine, ...) routine(__VA_ARGS__, SET)
#define EVERY(T, ON, fills_root, broadcast, collect, fcollect, alltoall, alltoalls) \
    int root = (int)(count % size); \
    FILLS(T, count, ON(broadcast, dest, source, count, root), rank == root && !fills_root ? UNTOUCHED : VALUE(root, i)) \
    FILLS(T, shares(count), ON(collect, dest, source, share(rank, count)), collected(i, count)) \
    FILLS(T, count * size, ON(fcollect, dest, source, count), VALUE(i / count, i % count)) \
    FILLS(T, count * size, ON(alltoall, dest, source, count), VALUE(i / count, rank * count + i % count)) \
    FILLS(T, 2 * count * size, ON(alltoalls, dest, source, 2, 3, count), \
          i % 2 ? UNTOUCHED : VALUE(i / 2 / count, 3 * (rank * count + i / 2 % count)))

#define TYPED(name, T) \
    static void test_##name(size_t count) { \
        EVERY(T, ON_TEAM, 1, shmem_##name##_broadcast, shmem_##name##_collect, shmem_##name##_fcollect, \
              shmem_##name##_alltoall, shmem_##name##_alltoalls) \
    }
RMA_TYPES(TYPED)

static void test_mem(size_t count) {
    EVERY(char, ON_TEAM, 1, shmem_broadcastmem, shmem_collectmem, shmem_fcollectmem, shmem_alltoallmem, shmem_alltoallsmem)
}
static void test_generic(size_t count) {
    EVERY(double, ON_TEAM, 1, shmem_broadcast, shmem_collect, shmem_fcollect, shmem_alltoall, shmem_alltoalls)
}
static void test_32(size_t count) {
    EVERY(int32_t, ON_SET, 0, shmem_broadcast32, shmem_collect32, shmem_fcollect32, shmem_alltoall32, shmem_alltoalls32)
}
static void test_64(size_t count) {
    EVERY(int64_t, ON_SET, 0, shmem_broadcast64, shmem_collect64, shmem_fcollect64, shmem_alltoall64, shmem_alltoalls64)
}

static void in_place_and_empty(void) {
    long *words = dest_bytes;
    for (int count = 1; count <= MOST; count *= 26) {
        for (int i = 0; i < count; i++) words[i] = rank + i;
        shmem_team_sync(team);
        shmem_long_broadcast(team, words, words, count, size - 1);
        for (int i = 0; i < count; i++) CHECK(words[i] == size - 1 + i);
    }
    words[rank] = -rank;
    shmem_team_sync(team);
    shmem_long_fcollect(team, words, words + rank, 1);
    for (int r = 0; r < size; r++) CHECK(words[r] == -r);
    CHECK(!shmem_long_broadcast(team, NULL, NULL, 0, 0) && !shmem_long_collect(team, NULL, NULL, 0));
    CHECK(!shmem_long_fcollect(team, NULL, NULL, 0) && !shmem_long_alltoall(team, NULL, NULL, 0));
    CHECK(!shmem_long_alltoalls(team, NULL, NULL, 1, 1, 0) && !shmem_long_sum_reduce(team, NULL, NULL, 0));
    shmem_team_sync(team);
}

/* Nothing comes between these, so a root can get far ahead. */
static void back_to_back(void) {
    static long results[2000], word;
    for (int i = 0; i < 2000; i++) {
        word = rank + i;
        shmem_long_broadcast(team, results + i, &word, 1, i / 500 % size);
    }
    for (int i = 0; i < 2000; i++) CHECK(results[i] == i / 500 % size + i);

    static long stamps[2];
    for (long round = 1; round <= scaled(500); round++) {
        shmem_long_p(stamps + round % 2, round, first + ((rank + 1) % size << log_stride));
        if (round % 3) shmem_barrier(SET);
        else shmem_quiet(), shmem_sync(SET);
        CHECK(stamps[round % 2] == round);
    }
    shmem_sync(team);
}

int main(void) {
    start();
    const size_t bytes = (3 * MOST * pes + 2 * pes * pes + 1) * sizeof(long double);
    dest_bytes = shmem_malloc(bytes), source_bytes = shmem_malloc(bytes);
    /* All the PEs; then the even and the odd ones side by side. */
    for (log_stride = 0; log_stride < 2; log_stride++) {
        shmem_team_t row;
        CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 1 << log_stride, NULL, 0, &row, NULL, 0, &team));
        rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team), first = me % (1 << log_stride);
        const size_t counts[] = {1, 2, 8, 15, 56, 57, 113, 449, MOST};
        for (int c = 0; c < 9; c++) test_mem(counts[c]), test_generic(counts[c]), test_32(counts[c]), test_64(counts[c]);
#define RUN(name, T) test_##name(3);
        RMA_TYPES(RUN)
        in_place_and_empty();
        back_to_back();
        shmem_barrier_all();
    }
    return finish();
}
