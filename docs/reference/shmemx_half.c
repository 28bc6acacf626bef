#include <shmemx.h>

int main(void) {
    static shmemx_bfloat16_t mine, largest;
    shmem_init();
    mine.bits = shmem_my_pe() == 0 ? 0x4000 : 0x3f80; /* 2.0 or 1.0 */
    shmemx_bfloat16_max_reduce(SHMEM_TEAM_WORLD, &largest, &mine, 1);
    shmem_finalize();
    return largest.bits != 0x4000;
}
