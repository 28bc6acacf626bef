#include <shmemx.h>

int main(void) {
    static uint64_t go, passed;
    shmemx_plan_t plan;
    shmem_req_h request;
    shmem_init();
    const int next = (shmem_my_pe() + 1) % shmem_n_pes();
    shmemx_plan_create(SHMEM_TEAM_WORLD, &plan);
    shmemx_plan_wait(plan, &go, 1, 1);
    shmemx_plan_signal(plan, &passed, 1, SHMEM_SIGNAL_ADD, next);
    shmemx_plan_start(plan, 1, &request);
    shmem_signal_add(&go, 1, next); /* This triggers the next PE's plan. */
    shmem_signal_wait_until(&passed, SHMEM_CMP_EQ, 1);
    const int status = shmem_req_wait(&request);
    shmemx_plan_destroy(plan);
    shmem_finalize();
    return status;
}
