/* Fills symmetric blocks to their ends. With an argument, PE 1 stores one byte more. */
#include "check.h"

int main(int argc, char **argv) {
    start();
    for (size_t len = 1; len < 300; len += 37) {
        char *block = shmem_calloc(1, len), *wall = shmem_malloc(len);
        memset(block, 1, len);
        block = shmem_realloc(block, 2 * len), wall = shmem_realloc(wall, 3 * len);
        shmem_putmem(block + len, block, len, next);
        shmem_barrier_all();
        if (argc > 1 && me == 1 && len == 38) ((volatile char *)block)[2 * len] = *argv[1]; /* [store] */
        CHECK(block[2 * len - 1] == 1);
        shmem_free(block), shmem_free(wall);
    }
    return finish();
}
