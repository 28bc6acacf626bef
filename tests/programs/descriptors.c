/* Usage: descriptors list | descriptors close STATUS | descriptors global_exit STATUS */
#define _GNU_SOURCE
#include "check.h"
#include <unistd.h>

int main(int argc, char **argv) {
    start();
    if (argc < 3) {
        CHECK(system("exec ls /proc/self/fd") == 0);
        return finish();
    }
    /* The last PE closes all but the standard streams, and reuses the numbers for a file of its own. */
    FILE *file = NULL;
    if (me == pes - 1) {
        closefrom(3);
        file = tmpfile();
        for (int fd = 0; fd < 40; fd++) CHECK(dup(fileno(file)) >= 0);
        if (!strcmp(argv[1], "global_exit")) shmem_global_exit(atoi(argv[2]));
    }
    shmem_finalize();
    if (file) return lseek(fileno(file), 0, SEEK_END) == 0 ? atoi(argv[2]) : 9;
    /* Long enough for oshrun to mention a PE that it thinks has not finalized. */
    sleep(3);
    puts("lingered");
    return 0;
}
