/* Fails unless the job has two PEs that share no memory. */
#include "check.h"

int main(void) {
    start();
    if (pes != 2 || is_near(next)) {
        if (me == 0) fputs("the two PEs must be on different nodes; name two hosts with --host\n", stderr);
        shmem_finalize();
        return 1;
    }
    return finish();
}
