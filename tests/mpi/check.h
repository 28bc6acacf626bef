/* What every MPI test starts from. Each runs on any number of ranks. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static MPI_Comm comm;
static int me, ranks, next, previous;
static const char *context = "";

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "rank %d of %d: %s:%d: %s: %s\n", me, ranks, __FILE__, __LINE__, context, #condition); \
            MPI_Abort(MPI_COMM_WORLD, 9); \
        } \
    } while (0)

static inline void use(MPI_Comm chosen) {
    comm = chosen;
    MPI_Comm_rank(comm, &me), MPI_Comm_size(comm, &ranks);
    next = (me + 1) % ranks, previous = (me + ranks - 1) % ranks;
}

static inline void start(void) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    use(MPI_COMM_WORLD);
    CHECK(provided == MPI_THREAD_MULTIPLE);
}

static inline int finish(void) {
    use(MPI_COMM_WORLD);
    MPI_Finalize();
    if (me == 0) puts("passed");
    return 0;
}

/* The same sequence on every rank. */
static inline int draw(int below) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % below);
}

static inline int is_ours(MPI_Win win) {
    char version[32];
    int is_set;
    MPI_Info info;
    MPI_Win_get_info(win, &info);
    MPI_Info_get(info, "farside_version", sizeof version - 1, version, &is_set);
    MPI_Info_free(&info);
    return is_set;
}

static inline int has_nodes(void) { return getenv("FARSIDE_VIRTUAL_NODES") || getenv("ON_HOSTS"); }

/* A window of each flavour, on each kind of memory. Displacements count bytes, from `start[rank]` on. */
enum { ALLOCATE, CREATE, DYNAMIC, CREATE_ON_ALLOC_MEM, DYNAMIC_ON_ALLOC_MEM, SHARED, KINDS };
#define EACH_KIND(kind) for (int kind = 0; kind < (has_nodes() ? SHARED : KINDS); kind++)

typedef struct {
    int kind;
    MPI_Win win;
    void *memory;
    MPI_Aint start[64];
} window;

static inline int is_dynamic(int kind) { return kind == DYNAMIC || kind == DYNAMIC_ON_ALLOC_MEM; }

/* The window's memory starts as zeros. */
static inline window open_window(int kind, MPI_Aint bytes) {
    static const char *names[] = {"allocate", "create", "dynamic", "create on Alloc_mem", "dynamic on Alloc_mem", "shared"};
    window w = {.kind = kind};
    MPI_Aint own = 0;
    context = names[kind];
    if (kind == CREATE || kind == DYNAMIC) w.memory = malloc(bytes);
    else if (kind == ALLOCATE) MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, comm, &w.memory, &w.win);
    else if (kind == SHARED) MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, comm, &w.memory, &w.win);
    else MPI_Alloc_mem(bytes, MPI_INFO_NULL, &w.memory);
    memset(w.memory, 0, bytes);
    if (kind == CREATE || kind == CREATE_ON_ALLOC_MEM) MPI_Win_create(w.memory, bytes, 1, MPI_INFO_NULL, comm, &w.win);
    if (is_dynamic(kind)) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &w.win);
        MPI_Win_attach(w.win, w.memory, bytes);
        MPI_Get_address(w.memory, &own);
    }
    MPI_Allgather(&own, 1, MPI_AINT, w.start, 1, MPI_AINT, comm);
    CHECK(is_ours(w.win));
    return w;
}

static inline void close_window(window w) {
    MPI_Win_free(&w.win);
    CHECK(w.win == MPI_WIN_NULL);
    if (w.kind == CREATE || w.kind == DYNAMIC) free(w.memory);
    else if (w.kind != ALLOCATE && w.kind != SHARED) MPI_Free_mem(w.memory);
}

static inline MPI_Group only(int rank) {
    MPI_Group all, one;
    MPI_Comm_group(comm, &all), MPI_Group_incl(all, 1, &rank, &one), MPI_Group_free(&all);
    return one;
}

#endif
