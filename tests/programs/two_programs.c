/* Two builds of this have equally many pages of variables, at different places. */
#include "check.h"

static struct {
    long padding[PADDING], inbox;
} variables;

int main(void) {
    start();
    long *inbox = shmem_calloc(1, sizeof *inbox);
    shmem_long_p(inbox, 1, next);
    shmem_barrier_all();
    if (*inbox == 1) puts("the heap works");
    shmem_barrier_all();
    shmem_long_p(&variables.inbox, 1, next);
    return finish();
}
