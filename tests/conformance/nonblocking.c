/* Nonblocking collectives. */
#include "check.h"
#include <dirent.h>
#include <pthread.h>
#include <shmemx.h>
#include <unistd.h>

enum { MOST = 20000, ROOM = 10000, UNTOUCHED = -7 };
#define MANY scaled(ROOM)
static long *source, *dest;

static void finish_ok(shmem_req_h *request) {
    int status;
    if (draw(2)) status = shmem_req_wait(request);
    else while ((status = shmem_req_test(request)) > 0) CHECK(*request != SHMEM_REQ_INVALID);
    CHECK(status == 0 && *request == SHMEM_REQ_INVALID);
}

static int threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static long value(long rank, long i) { return rank * 1000003 + i; }

/* There is no sync between calls, and each PE prepares its buffers just before it starts. */
static void every_call(shmem_team_t team) {
    const int rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team);
    const long counts[] = {0, 1, 3, 14, 15, 300, MOST / size / 3};
    for (int round = 0; round < 7 * 9; round++) {
        const long n = counts[round % 7], call = round / 7, root = round % size;
        if (rank == round % 5) usleep(300);
        for (long i = 0; i <= 3 * n * size; i++) source[i] = value(rank, i), dest[i] = UNTOUCHED;
        shmem_req_h r;
        long filled = n;
        switch (call) {
        case 0: CHECK(!shmem_broadcast_nb(team, dest, source, n, root, &r)); break;
        case 1: CHECK(!shmem_alltoall_nb(team, dest, source, n, &r)); filled = n * size; break;
        case 2: CHECK(!shmemx_alltoalls_nb(team, dest, source, 3, 2, n, &r)); filled = 3 * n * size; break;
        case 3: CHECK(!shmemx_fcollectmem_nb(team, dest, source, n * sizeof(long), &r)); filled = n * size; break;
        case 4: CHECK(!shmemx_collect_nb(team, dest, source, n * (rank % 2), &r)); filled = n * (size / 2); break;
        case 5: CHECK(!shmemx_sum_reduce_nb(team, dest, source, n, &r)); break;
        case 6: CHECK(!shmemx_sum_inscan_nb(team, dest, source, n, &r)); break;
        case 7: CHECK(!shmemx_sum_exscan_nb(team, dest, source, n, &r)); break;
        default: CHECK(!shmemx_max_reduce_nb(team, source, source, n, &r));
        }
        finish_ok(&r);
        if (call == 8) memcpy(dest, source, n * sizeof *dest);
        /* The source is free again. */
        memset(source, 0, 3 * n * size * sizeof *source);
        for (long i = 0; i < filled; i++) {
            const long summed = call == 5 ? size : call == 6 ? rank + 1 : rank, third = i / 3;
            const long expected = call == 0   ? value(root, i)
                                  : call == 1 ? value(i / n, rank * n + i % n)
                                  : call == 2 ? (i % 3 ? UNTOUCHED : value(third / n, 2 * (rank * n + third % n)))
                                  : call == 3 ? value(i / n, i % n)
                                  : call == 4 ? value(2 * (i / n) + 1, i % n)
                                  : call == 8 ? value(size - 1, i)
                                              : value(summed * (summed - 1) / 2, summed * i);
            CHECK(dest[i] == expected);
        }
        CHECK(dest[filled] == UNTOUCHED);
    }
}

static void every_type(void) {
#define X(name, type) { \
    static type from[64], to[64]; \
    shmem_req_h r[3]; \
    for (int i = 0; i < pes; i++) from[i] = (type)(me + i); \
    CHECK(!shmem_##name##_alltoall_nb(SHMEM_TEAM_WORLD, to, from, 1, &r[0])); \
    CHECK(!shmem_##name##_broadcast_nb(SHMEM_TEAM_WORLD, to + pes, to, pes, pes - 1, &r[1])); \
    CHECK(!shmemx_##name##_min_reduce_nb(SHMEM_TEAM_WORLD, to + 2 * pes, to, pes, &r[2])); \
    CHECK(!shmemx_req_wait_all(r, 3)); \
    for (int i = 0; i < pes; i++) \
        CHECK(to[i] == (type)(me + i) && to[pes + i] == (type)(pes - 1 + i) && to[2 * pes + i] == (type)i); \
}
    RMA_TYPES(X)
}

/* Signals the next PE, after the one before has signalled, so each starts when all before it have. */
static void in_turn(void (*action)(void)) {
    static uint64_t turn, turns;
    turns++;
    if (me > 0) shmem_signal_wait_until(&turn, SHMEM_CMP_GE, turns);
    action();
    if (next > 0) shmem_signal_set(&turn, turns, next);
}

static shmem_req_h requests[ROOM];

static void start_three(void) {
    for (long i = 0; i < MOST; i++) {
        CHECK(dest[i] == UNTOUCHED);
        source[i] = me + 1;
    }
    CHECK(!shmem_long_alltoall_nb(SHMEM_TEAM_WORLD, dest, source, 500, &requests[0]));
    CHECK(!shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, dest + 8000, source, 8000, &requests[1]));
    CHECK(!shmem_sync_nb(SHMEM_TEAM_WORLD, &requests[2]));
    /* The collective cannot complete before the last PE has started it. */
    CHECK(next == 0 || shmem_req_test(&requests[2]) == SHMEMX_PENDING);
}

/* Each PE in turn waits while the others spin outside the library. */
static void starting_waits_for_nobody_and_finishing_needs_nobody(void) {
    static volatile int released;
    for (int waiter = 0; waiter < pes; waiter += 3) {
        for (long i = 0; i < MOST; i++) dest[i] = UNTOUCHED, source[i] = 0;
        shmem_barrier_all();
        in_turn(start_three);
        if (me == waiter) {
            CHECK(!shmemx_req_wait_all(requests, 3));
            for (int pe = 0; pe < pes; pe++) shmem_int_p((int *)&released, waiter + 1, pe);
        }
        while (released <= waiter) usleep(100);
        CHECK(!shmemx_req_wait_all(requests, 3));
        CHECK(dest[500 * pes - 1] == pes && dest[15999] == pes * (pes + 1) / 2);
    }
}

/* No PE is in the library, so only the agents can make progress. */
static void it_runs_in_the_background(void) {
    for (long i = 0; i < MOST; i++) source[i] = 1, dest[i] = 0;
    CHECK(!shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, dest, source, MOST, NULL));
    for (long i = 0; i < MOST; i++)
        while (((volatile long *)dest)[i] != pes) usleep(100);
    CHECK(!shmemx_team_complete(SHMEM_TEAM_WORLD));
}

static void a_barrier_completes_puts(void) {
    static int box;
    shmem_req_h r;
    for (int round = 1; round <= 50; round++) {
        shmem_int_p(&box, round, next);
        CHECK(!(round % 2 ? shmemx_barrier_all_nb(&r) : shmemx_barrier_nb(SHMEM_TEAM_WORLD, &r)));
        finish_ok(&r);
        CHECK(box == round && !shmemx_sync_all_nb(&r));
        finish_ok(&r);
    }
}

static void start_many(void) {
    for (long i = 0; i < MANY; i++) {
        source[i] = value(me, i);
        /* Long runs of broadcasts let a root get far ahead. */
        if (i % 100) shmem_long_broadcast_nb(SHMEM_TEAM_WORLD, dest + i, source + i, 1, i / 1000 % pes, &requests[i]);
        else shmemx_long_max_reduce_nb(SHMEM_TEAM_WORLD, dest + i, source + i, 1, &requests[i]);
    }
}

static void check_one(long i) {
    CHECK(requests[i] == SHMEM_REQ_INVALID && dest[i] == value(i % 100 ? i / 1000 % pes : pes - 1, i));
    dest[i] = 0;
}

static void *wait_for_a_share(void *first) {
    for (long k = (long)first; k < MANY; k += 3) {
        /* A different order on each PE. */
        const long i = (k * 7919 + me * 3331) % MANY;
        if (first) CHECK(shmem_req_wait(&requests[i]) == 0);
        else while (shmem_req_test(&requests[i]) != 0) {}
        check_one(i);
    }
    return NULL;
}

static void ten_thousand_in_flight(void) {
    in_turn(start_many);
    pthread_t others[2];
    for (long t = 0; t < 2; t++) CHECK(!pthread_create(&others[t], NULL, wait_for_a_share, (void *)(t + 1)));
    wait_for_a_share(NULL);
    for (long t = 0; t < 2; t++) pthread_join(others[t], NULL);

    static size_t indices[ROOM];
    size_t left = MANY, count;
    in_turn(start_many);
    for (int way = 0; left > 0; way = (way + 1) % 4, left -= count) {
        int status = way == 0   ? shmemx_req_wait_any(requests, MANY, indices)
                     : way == 1 ? shmemx_req_test_any(requests, MANY, indices)
                     : way == 2 ? shmemx_req_wait_some(requests, MANY, indices, &count)
                                : shmemx_req_test_some(requests, MANY, indices, &count);
        if (way < 2) count = indices[0] != SIZE_MAX;
        CHECK(status == (count ? 0 : SHMEMX_PENDING) && (count || way % 2));
        for (size_t k = 0; k < count; k++) check_one(indices[k]);
    }
    CHECK(!shmemx_req_wait_any(requests, MANY, indices) && indices[0] == SIZE_MAX);
    CHECK(!shmemx_req_test_some(requests, MANY, indices, &count) && count == 0);
    CHECK(!shmemx_req_test_all(requests, MANY) && !shmemx_req_wait_all(NULL, 0));
    CHECK(shmem_req_test(&requests[0]) < 0 && shmem_req_wait(&requests[0]) < 0);

    in_turn(start_many);
    while (shmemx_req_test_all(requests, MANY) != 0) CHECK(requests[0] != SHMEM_REQ_INVALID);
    for (long i = 0; i < MANY; i++) check_one(i);
}

static void memory_stays_flat(long operations) {
    long before = 0;
    for (long batch = 0; batch < operations / 100; batch++) {
        if (batch == 10) before = resident_kib();
        for (int i = 0; i < 100; i++) {
            source[i] = batch;
            shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, dest + i, source + i, 1, i % 2 ? NULL : &requests[i]);
        }
        CHECK(!shmemx_team_complete(SHMEM_TEAM_WORLD) && dest[99] == batch * pes);
        CHECK(!shmemx_req_wait_all(requests, 100));
    }
    /* libfabric's queues are rings, whose pages are touched one after the other. */
    CHECK(resident_kib() < before + (getenv("FARSIDE_TRANSPORT") ? 4096 : 256));
}

/* Blocking calls, and calls on other teams, may come in any order among the starts. */
static void calls_of_other_kinds_come_in_between(shmem_team_t team) {
    static int one = 1, sums[3];
    for (int k = 0; k < 3; k++) switch ((k + me) % 3) {
        case 0: shmemx_int_sum_reduce_nb(SHMEM_TEAM_WORLD, &sums[0], &one, 1, NULL); break;
        case 1: shmemx_int_sum_reduce_nb(team, &sums[1], &one, 1, &requests[0]); break;
        default: shmem_int_sum_reduce(SHMEM_TEAM_WORLD, &sums[2], &one, 1);
    }
    /* Destroying a team finishes its calls, and their requests stay good. */
    const int size = shmem_team_n_pes(team);
    shmem_team_destroy(team);
    CHECK(sums[1] == size && shmem_req_test(&requests[0]) == 0);
    CHECK(!shmemx_team_complete(SHMEM_TEAM_WORLD) && sums[0] == pes && sums[2] == pes);
}

int main(void) {
    start_with(SHMEM_THREAD_MULTIPLE);
    source = shmem_malloc((MOST + 10000) * sizeof *source), dest = shmem_malloc((MOST + 10000) * sizeof *dest);
    shmem_team_t row, column;
    CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, NULL, 0, &row, NULL, 0, &column));
    const int at_first = threads(), is_one_node = shmem_team_n_pes(SHMEM_TEAM_SHARED) == pes;
    CHECK(at_first == 1 + !!getenv("FARSIDE_REORDER") || !is_one_node);

    every_call(SHMEM_TEAM_WORLD);
    every_call(column);
    every_type();
    starting_waits_for_nobody_and_finishing_needs_nobody();
    it_runs_in_the_background();
    a_barrier_completes_puts();
    ten_thousand_in_flight();
    memory_stays_flat(pes == 2 && is_one_node ? 1000000 : has_many_nodes() ? 1200 : 5000);
    calls_of_other_kinds_come_in_between(column);
    CHECK(shmem_team_sync_nb(SHMEM_TEAM_INVALID, &requests[0]) != 0 && requests[0] == SHMEM_REQ_INVALID);

    /* Finalize finishes what all have started, and leaves no thread and no state behind. */
    static long totals[300];
    for (int life = 0; life < 2; life++) {
        for (int i = 0; i < 300; i++) totals[i] = 1;
        for (int i = 0; i < 3; i++) shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, totals, totals, 300, NULL);
        shmem_finalize();
        while (threads() > at_first) usleep(100);
        CHECK(totals[299] == pes * pes * pes);
        start();
    }
    return finish();
}
