/* Collectives whose dest overlaps their source. With an argument, an overlap that must be refused. */
#include "check.h"
#include <shmemx.h>

enum kind { BROADCAST, COLLECT, FCOLLECT, ALLTOALL, ALLTOALLS, REDUCE, INSCAN, EXSCAN, KINDS };
enum form { BLOCKING, NONBLOCKING, PLAN, ACTIVE_SET, FORMS };
enum { MOST = 2500, DST = 2, SST = 4 };
static long *arena, psync[SHMEM_SYNC_SIZE], calls;

static long value(int pe, long index) { return 1000000 * (calls * pes + pe) + index; }

/* The elements that a PE brings to a collect. */
static long share(int pe, long n) { return pe % 3 == 2 ? 0 : n + pe; }

static long shares_before(int pe, long n) { return pe ? share(pe - 1, n) + shares_before(pe - 1, n) : 0; }

static long sum_below(int limit, long index) { return limit ? value(limit - 1, index) + sum_below(limit - 1, index) : 0; }

/* Makes one call in any form but that for active sets. */
#define CALL(prefix, name, ...) \
    (form == BLOCKING      ? shmem_long_##name(SHMEM_TEAM_WORLD, __VA_ARGS__) \
     : form == NONBLOCKING ? prefix##_long_##name##_nb(SHMEM_TEAM_WORLD, __VA_ARGS__, &request) \
                           : shmemx_plan_long_##name(plan, __VA_ARGS__))

static void call_on_team(enum kind kind, enum form form, long *dest, long *source, long n) {
    shmem_req_h request;
    shmemx_plan_t plan;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    CHECK(!(kind == BROADCAST   ? CALL(shmem, broadcast, dest, source, n, pes - 1)
            : kind == COLLECT   ? CALL(shmemx, collect, dest, source, share(me, n))
            : kind == FCOLLECT  ? CALL(shmemx, fcollect, dest, source, n)
            : kind == ALLTOALL  ? CALL(shmem, alltoall, dest, source, n)
            : kind == ALLTOALLS ? CALL(shmemx, alltoalls, dest, source, DST, SST, n)
            : kind == REDUCE    ? CALL(shmemx, sum_reduce, dest, source, n)
            : kind == INSCAN    ? CALL(shmemx, sum_inscan, dest, source, n)
                                : CALL(shmemx, sum_exscan, dest, source, n)));
    if (form == PLAN) CHECK(!shmemx_plan_start(plan, 1, &request));
    if (form != BLOCKING) CHECK(!shmem_req_wait(&request));
    shmemx_plan_destroy(plan);
}

static void call_on_set(enum kind kind, long *dest, long *source, long n) {
    if (kind == BROADCAST) shmem_broadcast64(dest, source, n, pes - 1, 0, 0, pes, psync);
    if (kind == COLLECT) shmem_collect64(dest, source, share(me, n), 0, 0, pes, psync);
    if (kind == FCOLLECT) shmem_fcollect64(dest, source, n, 0, 0, pes, psync);
    if (kind == ALLTOALL) shmem_alltoall64(dest, source, n, 0, 0, pes, psync);
    if (kind == ALLTOALLS) shmem_alltoalls64(dest, source, DST, SST, n, 0, 0, pes, psync);
    if (kind == REDUCE) shmem_long_sum_to_all(dest, source, (int)n, 0, 0, pes, NULL, psync);
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) CHECK(psync[i] == SHMEM_SYNC_VALUE);
}

static void verify(enum kind kind, const long *dest, long n) {
    for (int pe = 0; pe < pes; pe++) {
        const long offset = shares_before(pe, n);
        for (long i = 0; kind == COLLECT && i < share(pe, n); i++) CHECK(dest[offset + i] == value(pe, i));
        for (long i = 0; i < n; i++) {
            if (kind == FCOLLECT) CHECK(dest[pe * n + i] == value(pe, i));
            if (kind == ALLTOALL) CHECK(dest[pe * n + i] == value(pe, me * n + i));
            if (kind == ALLTOALLS) CHECK(dest[(pe * n + i) * DST] == value(pe, (me * n + i) * SST));
        }
    }
    for (long i = 0; i < n; i++) {
        if (kind == BROADCAST) CHECK(dest[i] == value(pes - 1, i));
        if (kind >= REDUCE) CHECK(dest[i] == sum_below(kind == REDUCE ? pes : me + (kind == INSCAN), i));
    }
}

/* One call whose source starts `shift` elements after its dest. */
static void check(enum kind kind, enum form form, long n, long shift) {
    long *dest = arena + MOST, *source = dest + shift;
    calls++;
    for (long i = 0; i < SST * pes * n; i++) source[i] = value(me, i);
    shmem_barrier_all();
    if (form == ACTIVE_SET) call_on_set(kind, dest, source, n);
    else call_on_team(kind, form, dest, source, n);
    /* That form leaves the root's dest alone. */
    if (form != ACTIVE_SET || kind != BROADCAST || me != pes - 1) verify(kind, dest, n);
    shmem_barrier_all();
}

static void check_local_step(long shift) {
    shmemx_plan_t plan;
    shmem_req_h request;
    long *dest = arena + MOST;
    for (long i = -MOST; i < 2 * MOST; i++) dest[i] = i;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    CHECK(!shmemx_plan_long_sum_reduce_local(plan, dest, dest + shift, MOST));
    CHECK(!shmemx_plan_start(plan, 1, &request) && !shmem_req_wait(&request));
    for (long i = 0; i < MOST; i++) CHECK(dest[i] == 2 * i + shift);
    shmemx_plan_destroy(plan);
}

int main(int argc, char **argv) {
    /* At this level an active set of all PEs does not stand for the world team. */
    start_with(SHMEM_THREAD_MULTIPLE);
    const long apart = DST * pes * (MOST + pes), counts[] = {2, 20, MOST};
    arena = shmem_calloc(MOST + apart + SST * pes * MOST, sizeof *arena);
    if (argc > 1 && !strcmp(argv[1], "one_pe")) check(ALLTOALL, BLOCKING, MOST, me ? apart : 0);
    if (argc > 1 && !strcmp(argv[1], "active_set")) call_on_set(FCOLLECT, arena, arena, MOST), shmem_sync_all();
    for (enum form form = 0; form < FORMS; form++) {
        for (int size = 0; size < 3; size++) {
            const long n = counts[size];
            for (enum kind kind = 0; kind < (form == ACTIVE_SET ? INSCAN : KINDS); kind++) {
                if (kind != FCOLLECT || form != ACTIVE_SET) check(kind, form, n, 0);
                check(kind, form, n, 1), check(kind, form, n, -1);
            }
            /* Each part is where it belongs already, on all PEs or on the first alone. */
            check(FCOLLECT, form, n, me * n), check(FCOLLECT, form, n, me ? apart : 0);
            check(COLLECT, form, n, shares_before(me, n)), check(COLLECT, form, n, me ? apart : 0);
            /* Elements that interleave on one PE alone are no overlap. */
            check(ALLTOALLS, form, n, me ? apart : 1), check(ALLTOALLS, form, n, 2);
        }
    }
    check_local_step(1), check_local_step(-1);
    return finish();
}
