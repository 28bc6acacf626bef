/* Usage: unique_id make, which writes an id to the file `id` and stays; or unique_id PE PES [lose|STATUS], which joins with it. PE 0 makes
 * the id if MAKER is set. With `lose`, the PE is killed once it has joined, and with a status it ends the job. */
#include "check.h"
#include <shmemx.h>
#include <signal.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static long total;
    shmemx_uniqueid_t id;
    FILE *file;
    if (argc == 2 || (getenv("MAKER") && atoi(argv[1]) == 0)) {
        CHECK(shmemx_get_uniqueid(&id) == 0 && (file = fopen("new", "w")));
        CHECK(fwrite(&id, sizeof id, 1, file) == 1 && fclose(file) == 0 && rename("new", "id") == 0);
        if (argc == 2) return pause();
    }
    while (!(file = fopen("id", "r"))) usleep(1000);
    CHECK(fread(&id, sizeof id, 1, file) == 1);
    if (shmemx_init_uniqueid(&id, atoi(argv[1]), atoi(argv[2])) != 0) return 3;
    if (argc > 3 && !strcmp(argv[3], "lose")) raise(SIGKILL);
    if (argc > 3) shmem_global_exit(atoi(argv[3]));
    me = shmem_my_pe(), pes = shmem_n_pes();
    CHECK(me == atoi(argv[1]) && pes == atoi(argv[2]));
    for (int pe = 0; pe < pes; pe++) shmem_long_atomic_add(&total, me, pe);
    shmem_barrier_all();
    printf("PE %d has %ld, with %d on its node\n", me, total, shmem_team_n_pes(SHMEM_TEAM_SHARED));
    CHECK(shmemx_init_uniqueid(&id, me, pes) != 0);
    shmem_finalize();
    return 0;
}
