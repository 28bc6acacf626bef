/* The matrix for MPI's windows, on three ranks. MEMORY=malloc makes the window with MPI_Win_create. */
#include <mpi.h>
#include <unistd.h>

#define COMM MPI_COMM_WORLD
#define AT(data) OWNER, (data) - memory

/* A window has the matrix's data, a flag, and then the targets of the puts that have that data as their source. */
enum { LEN = 8192, FLAG = 128, TARGETS = 256 };
static const long ones[] = {1, 1, 1, 1};
static long buffers[LEN];
static long *memory, used;
static MPI_Win win;
static MPI_Datatype every_other;
static int me, is_locked;

static long *fresh(void) { return buffers + 4 * used++; }

#define KINDS "window_kinds.h"
#include "matrix.h"

static int is_zero(long *word, int rank) { return rank == OWNER && *word == 0; }

static void meet(void) {
    /* Otherwise this flush could complete an incomplete access before the second access has looked. */
    if (getenv("VERIFY")) MPI_Barrier(COMM);
    if (is_locked) MPI_Win_flush_all(win);
    MPI_Barrier(COMM);
}

/* The passive ways all run in one epoch. */
static void first_complete(const struct pair *pair) {
    first(pair);
    if (pair->variant != INCOMPLETE) MPI_Win_flush_all(win);
}

#define WAY(name, tell, ...) \
    static void name(const struct pair *pair) { \
        if (me == pair->from) first_complete(pair), tell; \
        if (me == pair->to) SECOND_AFTER(__VA_ARGS__); \
    }

#define SET_FLAG MPI_Accumulate(&pair->number, 1, MPI_LONG, pair->to, FLAG, 1, MPI_LONG, MPI_REPLACE, win)

WAY(by_message, MPI_Send(NULL, 0, MPI_INT, pair->to, 0, COMM), MPI_Recv(NULL, 0, MPI_INT, pair->from, 0, COMM, MPI_STATUS_IGNORE))
WAY(by_fetch, SET_FLAG, for (long seen = 0; seen < pair->number; usleep(10)) MPI_Fetch_and_op(ones, &seen, MPI_LONG, me, FLAG, MPI_NO_OP, win), MPI_Win_flush(me, win))
WAY(by_polling, SET_FLAG, MPI_Win_sync(win); while (memory[FLAG] < pair->number) usleep(10), MPI_Win_sync(win))

static void by_barrier(const struct pair *pair) {
    if (me == pair->from) first_complete(pair);
    if (me == pair->to) SECOND_AFTER(MPI_Barrier(COMM));
    else MPI_Barrier(COMM);
}

static void by_flush(const struct pair *pair) {
    if (me != OWNER) return;
    first(pair);
    SECOND_AFTER(MPI_Win_flush_local_all(win));
}

static void by_fence(const struct pair *pair) {
    MPI_Win_fence(0, win);
    if (me == pair->from) first(pair);
    if (me == pair->to) SECOND_AFTER(MPI_Win_fence(0, win));
    else MPI_Win_fence(0, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
}

static MPI_Group group_of(int rank) {
    MPI_Group all, one;
    MPI_Comm_group(COMM, &all), MPI_Group_incl(all, 1, &rank, &one), MPI_Group_free(&all);
    return one;
}

static void by_pscw(const struct pair *pair) {
    MPI_Group peer = group_of(me == OWNER ? 0 : OWNER);
    if (me == 0) MPI_Win_start(peer, 0, win), first(pair), MPI_Win_complete(win);
    if (me == OWNER) {
        MPI_Win_post(peer, 0, win);
        SECOND_AFTER(MPI_Win_wait(win));
    }
    MPI_Group_free(&peer);
}

/* Either rank may come first. Two shared locks order nothing. */
static void by_exclusive_lock(const struct pair *pair) {
    const int type = pair->variant == EARLY ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE;
    if (me != pair->from && me != pair->to) return;
    MPI_Win_lock(type, OWNER, 0, win);
    if (me == OWNER) MPI_Win_lock(MPI_LOCK_SHARED, 0, MPI_MODE_NOCHECK, win), MPI_Win_lock(MPI_LOCK_SHARED, 2, MPI_MODE_NOCHECK, win);
    (me == pair->from ? pair->first : pair->second)->access(pair->data);
    if (me == OWNER) MPI_Win_unlock(0, win), MPI_Win_unlock(2, win);
    MPI_Win_unlock(OWNER, win);
}

#define ROW(function, ...) {.name = #function, .run = function, __VA_ARGS__}
static const struct way ways[] = {
    ROW(by_message), ROW(by_fetch), ROW(by_polling), ROW(by_barrier), ROW(by_flush, IN_ONE_PE | COMPLETES, PENDING),
    ROW(by_fence, COMPLETES), ROW(by_pscw, COMPLETES, .second_needs = OWN | PLAIN), ROW(by_exclusive_lock, COMPLETES), {0}};

static int can_run(int properties) { return properties >= 0; }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(COMM, &me);
    MPI_Type_vector(2, 1, 2, MPI_LONG, &every_other), MPI_Type_commit(&every_other);
    if (getenv("MEMORY")) MPI_Win_create(memory = malloc(sizeof buffers), sizeof buffers, sizeof(long), MPI_INFO_NULL, COMM, &win);
    else MPI_Win_allocate(sizeof buffers, sizeof(long), MPI_INFO_NULL, COMM, &memory, &win);
    _Static_assert((int)DATA <= FLAG, "the flag follows the data");
    memset(memory, 0, sizeof buffers);
    if (me == 0) memcpy(memory, ones, sizeof ones);
    is_locked = argc > 1 && !strstr("by_fence by_pscw by_exclusive_lock", argv[1]);
    if (is_locked) MPI_Win_lock_all(0, win);
    const int status = run_matrix(argc, argv, ways, memory, me, can_run, meet);
    if (is_locked) MPI_Win_unlock_all(win);
    MPI_Win_free(&win), MPI_Type_free(&every_other);
    MPI_Finalize();
    return status;
}
