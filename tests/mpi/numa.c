/* On two ranks in two NUMA domains: each page of a window is in its owner's domain, though the peer touches it first. */
#define _GNU_SOURCE
#include "check.h"
#include "../programs/domains.h"

/* Checks the second half of the peer's memory, since ranks may share the page between them. */
static void check_window(const char *name, MPI_Aint len, int is_shared) {
    char *mine, *theirs;
    int unit;
    MPI_Win win;
    context = name;
    (is_shared ? MPI_Win_allocate_shared : MPI_Win_allocate)(len, 1, MPI_INFO_NULL, comm, &mine, &win);
    CHECK(is_ours(win));
    MPI_Win_shared_query(win, next, &len, &unit, &theirs);
    CHECK(len > 0);
    for (MPI_Aint at = len / 2; at < len - MIB / 8; at += MIB / 4) CHECK(touch(theirs + at) == next);
    MPI_Win_free(&win);
}

int main(void) {
    start();
    check_binding();
    check_window("large", 16 * MIB, 0);
    check_window("large and shared", 16 * MIB, 1);
    /* These reuse what was the other rank's piece of a shared window. */
    check_window("larger", 24 * MIB, 0);
    check_window("shared, of small pieces", 5 * MIB, 1);
    check_window("small", 7 * MIB, 0);
    return finish();
}
