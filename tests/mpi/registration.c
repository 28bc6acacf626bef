/* A registration cache learns of every page that Farside replaces. UCX's own memory hooks tell this one. */
#include "check.h"
#include <farside_mpi.h>
#include <ucm/api/ucm.h>

enum { SMALL = 1 << 20, LARGE = 16 << 20 };

/* The addresses that are "registered". An event that covers one drops it, as in UCX's cache. */
static char *volatile cached[3];

static void on_unmap(ucm_event_type_t type, ucm_event_t *event, void *state) {
    (void)type, (void)state;
    for (int i = 0; i < 3; i++)
        if ((uintptr_t)cached[i] - (uintptr_t)event->vm_unmapped.address < event->vm_unmapped.size) cached[i] = NULL;
}

/* The large block takes the pages of the small one, which has other addresses for them. */
static void free_mem_is_seen(void) {
    char *small, *large, *neighbour;
    MPI_Alloc_mem(8, MPI_INFO_NULL, &neighbour), *neighbour = 7;
    MPI_Alloc_mem(SMALL, MPI_INFO_NULL, &small), cached[0] = small + SMALL / 2, MPI_Free_mem(small);
    MPI_Alloc_mem(LARGE, MPI_INFO_NULL, &large), memset(large, 1, LARGE);
    cached[1] = large, cached[2] = large + LARGE - 1;
    CHECK(cached[0] && *cached[0] == 1);
    MPI_Free_mem(large);
    CHECK(!cached[0] && !cached[1] && !cached[2] && *neighbour == 7);
    MPI_Free_mem(neighbour);
}

static char *memory_of(window w, int rank) {
    char *base;
    int unit;
    MPI_Aint size;
    if (is_dynamic(w.kind)) MPIX_Win_shared_query_at(w.win, rank, w.start[rank], &size, &base);
    else MPI_Win_shared_query(w.win, rank, &size, &unit, &base);
    CHECK(size == LARGE);
    return base;
}

/* A peer's memory may be a buffer too. Its old pages are dropped before the program has its address again. */
static void a_freed_window_is_seen(int kind) {
    window w = open_window(kind, LARGE);
    cached[0] = (char *)w.memory + SMALL, cached[1] = memory_of(w, next) + SMALL;
    close_window(w), MPI_Barrier(comm);
    w = open_window(kind, LARGE);
    ((char *)w.memory)[SMALL] = 5, MPI_Barrier(comm);
    CHECK(memory_of(w, next)[SMALL] == 5 && !cached[0] && !cached[1]);
    /* With no new hole, what is registered stays so. */
    cached[1] = memory_of(w, next) + SMALL;
    CHECK(memory_of(w, next) + SMALL == cached[1]);
    close_window(w);
}

int main(void) {
    start();
    CHECK(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, on_unmap, NULL) == UCS_OK);
    free_mem_is_seen();
    EACH_KIND(kind) if (kind != CREATE && kind != DYNAMIC) a_freed_window_is_seen(kind);
    ucm_unset_event_handler(UCM_EVENT_VM_UNMAPPED, on_unmap, NULL);
    return finish();
}
