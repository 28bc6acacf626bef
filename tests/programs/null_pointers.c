/* Passes a null pointer to the routine that the argument names. With no argument, it passes one to every
 * routine that takes a count, with a count of 0, which is legal. */
#include "check.h"
#include <shmemx.h>

static long words[8];
static uint64_t signal_word;
static const char *chosen;

#define CALL(routine, ...) if (chosen && !strcmp(chosen, #routine)) routine(__VA_ARGS__)
/* The count is a constant, which the inline forms need. */
#define COUNTED(routine, ...) \
    { enum { n = 2 }; CALL(routine, __VA_ARGS__); } \
    { enum { n = 0 }; if (!chosen) routine(__VA_ARGS__); }

static void plan_steps(void) {
    shmemx_plan_t plan;
    CHECK(shmemx_plan_create(SHMEM_TEAM_WORLD, NULL) == SHMEMX_ERR_FAILED);
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    for (int n = 0; n < 3; n += 2) {
        const int expected = n ? SHMEMX_ERR_FAILED : 0;
        CHECK(shmemx_plan_long_put(plan, words, NULL, n, next) == expected);
        CHECK(shmemx_plan_long_get(plan, NULL, words, n, next) == expected);
        CHECK(shmemx_plan_long_iput(plan, words, NULL, 1, -1, n, next) == expected);
        CHECK(shmemx_plan_long_iget(plan, NULL, words, -1, 1, n, next) == expected);
        CHECK(shmemx_plan_putmem_signal(plan, words, NULL, n, &signal_word, 1, SHMEM_SIGNAL_ADD, next) == expected);
        CHECK(shmemx_plan_long_sum_reduce_local(plan, words, NULL, n) == expected);
    }
    CHECK(shmemx_plan_long_atomic_fetch_inc(plan, NULL, words, next) == SHMEMX_ERR_FAILED);
    shmem_req_h request;
    CHECK(!shmemx_plan_start(plan, 1, &request) && !shmem_req_wait(&request));
}

int main(int argc, char **argv) {
    shmem_ctx_t ctx;
    shmem_team_t team;
    shmem_req_h requests[2] = {SHMEM_REQ_INVALID, SHMEM_REQ_INVALID};
    size_t indices[2];
    int number;
    chosen = argc > 1 ? argv[1] : NULL;
    start();
    CHECK(!shmem_ctx_create(0, &ctx));
    COUNTED(shmem_putmem, words, NULL, n, next)
    COUNTED(shmem_long_get, NULL, words, n, next)
    COUNTED(shmem_ctx_put64_nbi, ctx, words, NULL, n, next)
    COUNTED(shmem_long_get_nbi, NULL, words, n, next)
    COUNTED(shmem_long_iput, words, NULL, 1, -1, n, next)
    COUNTED(shmem_long_ibget, NULL, words, 2, 2, 1, n, next)
    COUNTED(shmem_long_put_signal, words, NULL, n, &signal_word, 1, SHMEM_SIGNAL_ADD, next)
    COUNTED(shmem_putmem_signal_nbi, words, NULL, n, &signal_word, 1, SHMEM_SIGNAL_ADD, next)
    COUNTED(shmem_pe_quiet, NULL, n)
    COUNTED(shmem_long_test_some, words, n, NULL, NULL, SHMEM_CMP_EQ, 0)
    COUNTED(shmem_long_wait_until_all_vector, words, n, NULL, SHMEM_CMP_EQ, NULL)
    COUNTED(shmemx_req_wait_some, requests, n, NULL, indices)
    COUNTED(shmem_long_alltoall, SHMEM_TEAM_WORLD, words, NULL, n)
    CALL(shmem_long_atomic_fetch_add_nbi, NULL, words, 1, next);
    CALL(shmem_long_atomic_fetch_nbi, NULL, words, next);
    CALL(shmemx_req_test_some, requests, 2, indices, NULL);
    CALL(shmemx_req_wait_any, requests, 2, NULL);
    CALL(shmem_ctx_create, 0, NULL);
    CALL(shmem_ctx_get_team, ctx, NULL);
    CALL(shmem_team_split_strided, SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, NULL);
    CALL(shmem_team_split_2d, SHMEM_TEAM_WORLD, 1, NULL, 0, &team, NULL, 0, NULL);
    CALL(shmem_query_initialized, NULL);
    CALL(shmem_query_thread, NULL);
    CALL(shmem_info_get_version, &number, NULL);
    CALL(shmem_info_get_name, NULL);
    plan_steps();
    /* A put of nothing still sends its signal. */
    shmem_signal_wait_until(&signal_word, SHMEM_CMP_EQ, 3);
    return finish();
}
