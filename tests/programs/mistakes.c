/* The last PE makes the mistake that the argument names. The others wait in a barrier. */
#include "check.h"
#include <shmemx.h>
#include <sys/wait.h>
#include <unistd.h>

static long words[8], psync[SHMEM_SYNC_SIZE];
static const long constant = 1;
static uint64_t signal_word;

#define IS(name) (!strcmp(argv[1], name))

int main(int argc, char **argv) {
    long on_stack[SHMEM_SYNC_SIZE] = {0}, *private = calloc(1, 8);
    if (argc < 2) return 2;
    if (IS("p_before_init")) shmem_long_p(words, 1, 0);
    if (IS("malloc_before_init")) shmem_malloc(0);
    if (IS("fence_before_init")) shmem_fence();
    if (IS("my_pe_before_init")) shmem_my_pe();
    if (IS("finalize_before_init")) shmem_finalize();
    start();
    const int is_last = me == pes - 1;
    long *block = shmem_malloc(64);
    shmem_team_t team, gone;
    shmem_ctx_t ctx, stale;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &gone);
    shmem_team_create_ctx(gone, 0, &stale);
    shmem_team_destroy(gone);
    shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, 1, 1, NULL, 0, &team);
    shmem_team_create_ctx(team, 0, &ctx);

    if (IS("unequal_malloc")) shmem_malloc(is_last ? 200 : 100);
    if (IS("unequal_free")) shmem_free(is_last ? block : shmem_malloc(8));
    if (IS("unequal_reduce")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, words, words, is_last ? 2 : 1);
    if (IS("unequal_root")) shmem_long_broadcast(SHMEM_TEAM_WORLD, words, words, 1, next);
    shmem_req_h request = SHMEM_REQ_INVALID;
    shmemx_plan_t plan;
    shmemx_plan_create(SHMEM_TEAM_WORLD, &plan);
    if (IS("unequal_nb")) shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, words, words, is_last ? 2 : 1, &request);
    if (IS("unequal_root_nb")) shmem_long_broadcast_nb(SHMEM_TEAM_WORLD, words, words, 1, next, &request);
    long *large = IS("short_collect_nb") || IS("unwatched_failure") ? shmem_malloc(1 << 20) : NULL;
    if (IS("short_collect_nb")) shmemx_long_collect_nb(SHMEM_TEAM_WORLD, words, large, 1 << 17, &request);
    if (request != SHMEM_REQ_INVALID && shmem_req_wait(&request) == SHMEMX_ERR_FAILED) return 1;
    if (IS("unequal_plan")) is_last ? shmemx_plan_sync(plan) : shmemx_plan_long_fcollect(plan, words, words, 1);
    if (IS("lone_start")) {
        shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &gone);
        if (is_last) shmem_team_sync_nb(gone, NULL);
        shmem_team_destroy(gone);
    }
    if (IS("after_finalize")) shmem_finalize(), shmem_long_g(block, 0);
    if (is_last) {
        if (IS("pe_too_high")) shmem_long_p(block, 1, pes);
        if (IS("pe_negative")) shmem_getmem(on_stack, words, 8, -1);
        if (IS("pe_outside_team")) shmem_ctx_long_atomic_inc(ctx, words, 1);
        if (IS("pe_in_quiet")) shmem_pe_quiet(&pes, 1);
        if (IS("pe_long_double")) shmem_longdouble_p((long double *)block, 1, 70000);
        if (IS("root")) shmem_long_broadcast(team, words, words, 1, 1);
        if (IS("stack")) shmem_long_p(on_stack, 1, 0);
        if (IS("private")) shmem_long_get(on_stack, private, 1, 0);
        if (IS("null")) shmem_long_put(NULL, on_stack, 1, 0);
        if (IS("constant")) shmem_long_p((long *)&constant, 1, 0);
        if (IS("peer_address")) shmem_long_p(shmem_ptr(block, 0), 1, 0);
        if (IS("past_heap")) shmem_long_put(block, on_stack, 1 << 20, 0);
        if (IS("past_statics")) shmem_long_iput(words, on_stack, 1 << 20, 1, 2, 0);
        if (IS("count_overflow")) shmem_long_put(block, on_stack, (1ul << 61) + 1, 0);
        if (IS("signal_on_stack")) shmem_long_put_signal(block, words, 1, (uint64_t *)on_stack, 1, SHMEM_SIGNAL_SET, 0);
        if (IS("wait_on_stack")) shmem_long_wait_until(on_stack, SHMEM_CMP_EQ, 1);
        if (IS("lock_on_stack")) shmem_set_lock(on_stack);
        if (IS("reduce_on_stack")) shmem_long_sum_reduce(team, on_stack, words, 1);
        if (IS("psync_on_stack")) shmem_barrier(me, 0, 1, on_stack);
        if (IS("misaligned_atomic")) shmem_long_atomic_add((long *)((uintptr_t)block + 4), 1, 0);
        if (IS("misaligned_signal")) shmem_signal_set((uint64_t *)((uintptr_t)words + 1), 1, 0);
        if (IS("misaligned_wait")) shmem_int_test((int *)((uintptr_t)block + 2), SHMEM_CMP_EQ, 0);
        if (IS("comparison")) shmem_long_test(words, 42, 0);
        if (IS("signal_operator")) shmem_long_put_signal(block, words, 1, &signal_word, 1, 42, 0);
        if (IS("alignment")) shmem_align(24, 8);
        if (IS("free_inside")) shmem_free(block + 2);
        if (IS("lone_malloc")) shmem_malloc(8);
        if (IS("stale_team")) shmem_team_sync(gone);
        if (IS("stale_context")) shmem_ctx_long_p(stale, words, 1, 0);
        if (IS("invalid_team")) shmem_team_sync(SHMEM_TEAM_INVALID);
        if (IS("invalid_context")) shmem_ctx_long_p(SHMEM_CTX_INVALID, words, 1, 0);
        if (IS("destroy_world")) shmem_team_destroy(SHMEM_TEAM_WORLD);
        if (IS("unheld_lock")) shmem_clear_lock(words);
        if (IS("active_set")) shmem_barrier(0, 1, pes, psync);
        if (IS("not_in_set")) shmem_barrier(0, 0, 1, psync);
        if (IS("root_nb")) shmem_long_broadcast_nb(team, words, words, 1, 1, &request);
        if (IS("stack_nb")) shmem_long_alltoall_nb(team, on_stack, words, 1, &request);
        if (IS("stale_request")) {
            shmemx_plan_start(plan, 1, &request);
            shmem_req_h copy = request;
            shmem_req_wait(&request), shmem_req_test(&copy);
        }
        if (IS("stale_plan")) shmemx_plan_destroy(plan), shmemx_plan_start(plan, 1, NULL);
        while (IS("leaked_requests")) shmemx_plan_start(plan, 1, &request);
        if (IS("unmatched_at_finalize")) shmemx_sync_all_nb(NULL);
        if (IS("unwatched_failure")) shmemx_long_collect_nb(team, words, large, 1 << 17, NULL);
        if (IS("forked")) {
            int status;
            if (fork() == 0) shmem_long_p(words, 1, 0), _exit(0);
            wait(&status);
            return WEXITSTATUS(status);
        }
    }
    shmem_barrier_all();
    free(private);
    return finish();
}
