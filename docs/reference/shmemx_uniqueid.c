#include <shmemx.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    shmemx_uniqueid_t id;
    int status = 0;
    if (shmemx_get_uniqueid(&id) != 0) return 1;
    const int me = fork() == 0;
    if (shmemx_init_uniqueid(&id, me, 2) != 0) return 1;
    shmem_barrier_all();
    shmem_finalize();
    if (me == 0) wait(&status);
    return status != 0;
}
