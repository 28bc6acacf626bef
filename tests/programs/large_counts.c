/* Counts past 2^31, on two PEs. */
#include "check.h"

int main(void) {
    start();
    const size_t count = (1ul << 31) + 5, last = count - 1;
    unsigned char *block = shmem_malloc(count);
    CHECK(block);
    block[last] = me + 3;
    shmem_barrier_all();
    if (me == 0) shmem_uchar_put(block, block, count, 1);
    shmem_barrier_all();
    CHECK(block[last] == 3);
    shmem_uchar_sum_reduce(SHMEM_TEAM_WORLD, block, block, count);
    CHECK(block[last] == 6);
    block[last] += me;
    shmem_uchar_broadcast(SHMEM_TEAM_WORLD, block, block, count, 1);
    CHECK(block[last] == 7);
    shmem_uchar_iget(block, block, 1, last, 2, next);
    CHECK(block[1] == 7);
    return finish();
}
