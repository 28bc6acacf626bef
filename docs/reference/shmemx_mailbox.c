#include <shmemx.h>

static void add(const void *items, size_t count, void *sum) {
    for (size_t i = 0; i < count; i++) *(long *)sum += ((const long *)items)[i];
}

int main(void) {
    shmemx_mailbox_t box;
    long sum = 0;
    shmem_init();
    const int pes = shmem_n_pes();
    shmemx_mailbox_create(SHMEM_TEAM_WORLD, sizeof(long), add, &sum, &box);
    for (long item = 1; item <= 100; item++)
        for (int pe = 0; pe < pes; pe++) shmemx_mailbox_send(box, &item, pe);
    shmemx_mailbox_destroy(box);
    shmem_finalize();
    return sum != 5050 * pes;
}
