/* Allocates each size in turn and frees it, and prints whether it could. A block is used at both ends. */
#include "check.h"

int main(int argc, char **argv) {
    start();
    for (int a = 1; a < argc; a++) {
        size_t len = strtoul(argv[a], NULL, 0);
        char *block = shmem_malloc(len);
        if (block) shmem_char_p(block, 1, next), shmem_char_p(block + len - 1, 2, next);
        shmem_barrier_all();
        CHECK(!block || block[0] + block[len - 1] == 3);
        shmem_free(block);
        printf("%s %s\n", argv[a], block ? "yes" : "no");
    }
    shmem_finalize();
}
