#include <shmemx.h>

int main(void) {
    static long grid[3][3] = {{1, 2, 3}, {4, 5, 6}, {7, 8, 9}};
    long column[3];
    shmem_init();
    shmemx_long_iget_nbi(column, &grid[0][1], 1, 3, 3, 0);
    shmem_quiet();
    shmem_finalize();
    return column[2] != 8;
}
