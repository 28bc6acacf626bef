#include <shmemx.h>
#include <stdio.h>

int main(void) {
    shmem_init();
    void *block = shmem_malloc(1 << 20);
    printf("%zu bytes are in use\n", shmemx_heap_size() - shmemx_heap_free_space());
    shmem_free(block);
    shmem_finalize();
    return 0;
}
