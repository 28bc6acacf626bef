/* A tool that replaces some routines and counts their calls. */
#include "check.h"
#include <pshmem.h>

static int puts_seen, barriers_seen, others_seen;
static long word;
static long double wide;

void shmem_long_p(long *dest, long value, int pe) { puts_seen++, pshmem_long_p(dest, value, pe); }
void shmem_longdouble_p(long double *dest, long double value, int pe) { puts_seen++, pshmem_longdouble_p(dest, value, pe); }
void shmem_barrier_all(void) { barriers_seen++, pshmem_barrier_all(); }
void *shmalloc(size_t size) { return others_seen++, pshmalloc(size); }
void shmem_pcontrol(int level, ...) { others_seen += level; }

int main(void) {
    start();
    shmem_free(shmalloc(8));
    shmem_pcontrol(10);
    shmem_long_p(&word, 4, next), shmem_p(&wide, 0.5L, next), shmem_int64_p(&word, 4, next);
    shmem_barrier_all();
    shmem_finalize();
    /* The library's own barriers do not go through the tool. */
    CHECK(word == 4 && wide == 0.5L && puts_seen == 2 && barriers_seen == 1 && others_seen == 11);
    return finish();
}
