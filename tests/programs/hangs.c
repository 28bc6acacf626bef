/* A job that never ends. Each argument says what one PE does, and the last serves for all further PEs. Each PE first prints "here". */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>
#include <unistd.h>

static long flag = 6, flags[3], lock;
static uint64_t trigger = 2;

static void *wait_for_flag(void *unused) {
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 7); /* [wait] */
    return unused;
}

static void start_plan(shmem_req_h *request) {
    shmemx_plan_t plan;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    shmemx_plan_fence(plan), shmemx_plan_wait(plan, &trigger, 5, 0), shmemx_plan_quiet(plan);
    CHECK(!shmemx_plan_start(plan, 1, request));
}

int main(int argc, char **argv) {
    shmem_req_h request;
    pthread_t thread;
    start_with(SHMEM_THREAD_MULTIPLE);
    long *block = shmem_calloc(2, sizeof *block);
    if (me == 0) shmem_set_lock(&lock);
    shmem_barrier_all();
    const char *role = argv[me + 1 < argc ? me + 1 : argc - 1];
    puts("here"), fflush(stdout);
#define IS(name) (!strcmp(role, name))
    if IS("wait") wait_for_flag(NULL);
    if IS("own_value") block[1] = me, shmem_long_wait_until(block + 1, SHMEM_CMP_LT, 0);
    if IS("any") shmem_long_wait_until_any(flags, 3, NULL, SHMEM_CMP_GT, 4);
    if IS("test") while (!shmem_long_test(&flag, SHMEM_CMP_GT, 8)) {}
    if IS("barrier") shmem_barrier_all(); /* [barrier] */
    if IS("reduce") shmem_long_sum_reduce(SHMEM_TEAM_WORLD, flags, flags, 3);
    if IS("lock") shmem_set_lock(&lock);
    if IS("plan") start_plan(&request);
    if IS("request") start_plan(&request), shmem_req_wait(&request);
    if IS("nonblocking") shmem_team_sync_nb(SHMEM_TEAM_WORLD, &request);
    if IS("threads") pthread_create(&thread, NULL, wait_for_flag, NULL), shmem_sync_all();
    if IS("finalize") shmem_finalize();
    if IS("exit") return 0;
    for (;;) sleep(1);
}
