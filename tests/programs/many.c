/* A little of everything, for jobs of hundreds of PEs. */
#include "check.h"

static long mine, result, lock, count, flag;

int main(void) {
    start();
    long *all = shmem_malloc(pes * sizeof *all);
    mine = me;
    shmem_long_fcollect(SHMEM_TEAM_WORLD, all, &mine, 1);
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, all, all, pes);
    for (long pe = 0; pe < pes; pe++) CHECK(all[pe] == pe * pes);
    shmem_long_sum_exscan(SHMEM_TEAM_WORLD, &result, &mine, 1);
    CHECK(result == mine * (mine - 1) / 2);
    shmem_long_broadcast(SHMEM_TEAM_WORLD, &result, &mine, 1, pes - 1);
    CHECK(result == pes - 1);

    shmem_set_lock(&lock);
    shmem_long_p(&count, shmem_long_g(&count, 0) + 1, 0);
    shmem_clear_lock(&lock);
    if (me > 0) shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
    shmem_long_p(&flag, 1, next);
    shmem_barrier_all();
    CHECK(shmem_long_g(&count, 0) == pes);
    return finish();
}
