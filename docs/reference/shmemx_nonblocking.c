#include <shmemx.h>

int main(void) {
    static int one = 1, count;
    shmem_req_h request;
    shmem_init();
    shmemx_int_sum_reduce_nb(SHMEM_TEAM_WORLD, &count, &one, 1, &request);
    /* The PE could compute here. */
    const int failed = shmem_req_wait(&request) != 0 || count != shmem_n_pes();
    shmem_finalize();
    return failed;
}
