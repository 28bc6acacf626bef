/* Calls every kind of routine, at sizes that take each of its paths. It keeps next to nothing on the stack. */
#include "check.h"
#include <shmemx.h>

enum { LARGE = 20000 };
static const size_t counts[] = {1, 20, LARGE};
static long *dest, *source, word, lock, psync[SHMEM_SYNC_SIZE];
static uint64_t signal_word, signals;

static long value(int pe, size_t index) { return 100000l * pe + (long)index; }

/* Ends a call that has left `expected` at `index` of dest. */
static void leaves(size_t index, long expected) {
    CHECK(dest[index] == expected);
    dest[index] = -1;
    shmem_barrier_all();
}

static void transfers(shmem_ctx_t ctx, size_t n) {
    shmem_ctx_long_put(ctx, dest, source, n, next), shmem_ctx_quiet(ctx), shmem_sync_all();
    leaves(n - 1, value(previous, n - 1));
    shmem_ctx_long_put_nbi(ctx, dest, source, n, next), shmem_ctx_local_complete(ctx);
    shmem_ctx_pe_quiet(ctx, &next, 1), shmem_sync_all();
    leaves(n - 1, value(previous, n - 1));
    shmem_ctx_long_put_signal(ctx, dest, source, n, &signal_word, 1, SHMEM_SIGNAL_ADD, next);
    shmem_signal_wait_until(&signal_word, SHMEM_CMP_GE, ++signals), shmem_ctx_quiet(ctx);
    leaves(n - 1, value(previous, n - 1));
    shmem_ctx_long_get(ctx, dest, source, n, next);
    leaves(n - 1, value(next, n - 1));
    shmem_ctx_long_get_nbi(ctx, dest, source, n, next), shmem_ctx_quiet(ctx);
    leaves(n - 1, value(next, n - 1));
}

static void words(shmem_ctx_t ctx) {
    static long old;
    static size_t index;
    shmem_ctx_long_iput(ctx, dest, source, 2, 1, 5, next), shmem_ctx_quiet(ctx), shmem_sync_all();
    leaves(8, value(previous, 4));
    shmem_ctx_long_iget(ctx, dest, source, 1, 2, 5, next);
    leaves(4, value(next, 8));
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    shmem_ctx_long_p(ctx, &word, 1, next), shmem_ctx_fence(ctx);
    shmem_ctx_long_atomic_inc(ctx, &word, next), shmem_ctx_fence(ctx);
    CHECK(shmem_ctx_long_atomic_compare_swap(ctx, &word, 2, 3, next) == 2);
    shmem_ctx_long_atomic_fetch_add_nbi(ctx, &old, &word, 1, next);
    shmem_ctx_session_stop(ctx), shmem_ctx_quiet(ctx);
    CHECK(old == 3 && shmem_ctx_long_g(ctx, &word, next) == 4);
    CHECK(shmem_long_wait_until_some(&word, 1, &index, NULL, SHMEM_CMP_EQ, 4) == 1);
    CHECK(shmem_long_test(&word, SHMEM_CMP_EQ, 4));
    shmem_barrier_all();
}

static void collectives(shmem_team_t team, size_t n) {
    const int last = pes - 1;
    shmem_req_h request;
    shmem_long_broadcast(team, dest, source, n, last), leaves(n - 1, value(last, n - 1));
    shmem_long_collect(team, dest, source, n), leaves(last * n, value(last, 0));
    shmem_long_fcollect(team, dest, source, n), leaves(last * n, value(last, 0));
    shmem_long_alltoall(team, dest, source, n), leaves(last * n, value(last, me * n));
    shmem_long_alltoalls(team, dest, source, 2, 1, 1), leaves(2 * last, value(last, me));
    shmem_long_max_reduce(team, dest, source, n), leaves(n - 1, value(last, n - 1));
    shmem_long_sum_inscan(team, dest, source, n), leaves(0, value(me * (me + 1) / 2, 0));
    shmem_long_sum_exscan(team, dest, source, n), leaves(0, value(me * (me - 1) / 2, 0));
    memcpy(dest, source, pes * n * sizeof *dest), shmem_barrier_all();
    shmem_long_alltoall(team, dest, dest, n), leaves(last * n, value(last, me * n));
    shmemx_long_max_reduce_nb(team, dest, source, n, &request);
    CHECK(!shmem_req_wait(&request));
    leaves(n - 1, value(last, n - 1));
    shmem_long_alltoall_nb(team, dest, source, n, NULL);
    CHECK(!shmemx_team_complete(team));
    leaves(last * n, value(last, me * n));
    shmem_long_max_to_all(dest, source, (int)n, 0, 0, pes, NULL, psync), leaves(n - 1, value(last, n - 1));
    shmem_collect64(dest, source, n, 0, 0, pes, psync), leaves(last * n, value(last, 0));
    shmem_barrier(0, 0, pes, psync);
}

static void plans(size_t n) {
    shmemx_plan_t plan;
    shmem_req_h request;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    CHECK(!shmemx_plan_long_put_signal(plan, dest, source, n, &signal_word, 1, SHMEM_SIGNAL_ADD, next));
    CHECK(!shmemx_plan_wait(plan, &signal_word, ++signals, 1));
    CHECK(!shmemx_plan_long_max_reduce(plan, dest, dest, n));
    CHECK(!shmemx_plan_long_sum_reduce_local(plan, dest, dest, n));
    CHECK(!shmemx_plan_start(plan, 1, &request) && !shmemx_req_wait_all(&request, 1));
    shmemx_plan_destroy(plan);
    leaves(n - 1, 2 * value(pes - 1, n - 1));
}

int main(void) {
    shmem_team_t row, column;
    shmem_ctx_t ctx;
    start_with(SHMEM_THREAD_MULTIPLE);
    dest = shmem_calloc(pes * LARGE, sizeof *dest);
    source = shmem_realloc(shmem_align(4096, 8), pes * LARGE * sizeof *source);
    for (int i = 0; i < pes * LARGE; i++) source[i] = value(me, i);
    CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, pes, NULL, 0, &row, NULL, 0, &column));
    CHECK(!shmem_team_create_ctx(row, 0, &ctx));
    for (int i = 0; i < 3; i++) {
        transfers(SHMEM_CTX_DEFAULT, counts[i]), transfers(ctx, counts[i]);
        collectives(row, counts[i]), plans(counts[i]);
    }
    words(SHMEM_CTX_DEFAULT), words(ctx);
    shmem_set_lock(&lock), shmem_clear_lock(&lock);
    CHECK(shmem_ptr(dest, me) == dest && shmem_addr_accessible(dest, next));
    /* Failures that are returned, and explained. */
    CHECK(!shmem_malloc(SIZE_MAX / 2) && shmemx_plan_cancel(SHMEMX_PLAN_INVALID));
    CHECK(shmemx_cuda_init(1 << 20, 0, 0));
    shmem_ctx_destroy(ctx), shmem_team_destroy(row), shmem_free(dest);
    return finish();
}
