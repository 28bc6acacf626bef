/* How processes synchronise through MPI. This file knows no MPI library's handles or constants. Every
 * argument of these routines is an integer or a pointer, so it is passed on as a word.
 *
 * A completed receive counts as coming after every message that any rank has sent so far. That can hide a
 * race, but never invents one. A blocking collective counts as a barrier of its communicator. */
#include "next.h"

enum channel { MESSAGES, POSTED_RECEIVES, COLLECTIVES };

/* MPI_Sendrecv has the most arguments. */
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l

/* Fortran's bindings call the profiling name. A call that the MPI library makes of itself is ignored. */
#define ONE(name, before, after) \
    EXPORTED int name(WORDS) { \
        __attribute__((unused)) const char *routine = &#name[#name[0] == 'P']; \
        __typeof__(name) *next = NEXT(name); \
        if (!is_checked || is_ignoring()) return next(ARGUMENTS); \
        before; \
        begin_ignoring(); \
        const int result = next(ARGUMENTS); \
        end_ignoring(); \
        after; \
        return result; \
    }
#define ROUTINE(name, before, after) ONE(MPI_##name, before, after) ONE(PMPI_##name, before, after)

/* A synchronous send is complete only after its receive has been posted. */
static _Atomic int sends_synchronously;

static void send(void) { tell(SEND, MESSAGES); }
static void post(void) { tell(SEND, POSTED_RECEIVES); }

static void receive(void) {
    tell(RECEIVE, MESSAGES);
    if (sends_synchronously) tell(RECEIVE, POSTED_RECEIVES);
}

#define SENDS(name) ROUTINE(name, send(), )
#define RECEIVES(name) ROUTINE(name, post(), receive())
#define COMPLETES(name) ROUTINE(name, , receive())
#define EXCHANGES(name) ROUTINE(name, (send(), post()), receive())

SENDS(Send) SENDS(Bsend) SENDS(Rsend) SENDS(Isend) SENDS(Ibsend) SENDS(Irsend)
ROUTINE(Ssend, send(), tell(RECEIVE, POSTED_RECEIVES))
ROUTINE(Issend, (send(), sends_synchronously = 1), ) ROUTINE(Ssend_init, sends_synchronously = 1, )
ROUTINE(Irecv, post(), ) ROUTINE(Imrecv, post(), )
ROUTINE(Start, (send(), post()), ) ROUTINE(Startall, (send(), post()), )
RECEIVES(Recv) RECEIVES(Mrecv) EXCHANGES(Sendrecv) EXCHANGES(Sendrecv_replace)
COMPLETES(Probe) COMPLETES(Iprobe) COMPLETES(Mprobe) COMPLETES(Improbe) COMPLETES(Request_get_status)
COMPLETES(Wait) COMPLETES(Waitall) COMPLETES(Waitany) COMPLETES(Waitsome)
COMPLETES(Test) COMPLETES(Testall) COMPLETES(Testany) COMPLETES(Testsome)

#define NEIGHBOURS(name) EXCHANGES(Neighbor_##name) SENDS(Ineighbor_##name)
NEIGHBOURS(allgather) NEIGHBOURS(allgatherv) NEIGHBOURS(alltoall) NEIGHBOURS(alltoallv) NEIGHBOURS(alltoallw)
EXCHANGES(Comm_dup) EXCHANGES(Comm_split) EXCHANGES(Comm_split_type) EXCHANGES(Comm_create)

typedef int start_barrier_t(long communicator, long *request);
typedef int test_t(long *request, int *is_done, long *status), test_inter_t(long communicator, int *is_inter);

struct barrier {
    test_t *test;
    long request;
};

static int is_passed(void *pointer) {
    struct barrier *barrier = pointer;
    long status[8];
    int is_done = 0;
    return barrier->test(&barrier->request, &is_done, status) != 0 || is_done;
}

/* A barrier that leaves the CPU to others, as the library's waits do. Returns whether it could start. */
static int pass_barrier(const char *routine, long communicator, start_barrier_t *start, test_t *test) {
    struct barrier barrier = {test, 0};
    begin_ignoring();
    const int has_started = start(communicator, &barrier.request) == 0;
    if (has_started) wait_until(routine, is_passed, &barrier);
    end_ignoring();
    return has_started;
}

/* Joins the members' clocks, and returns 1. The second barrier keeps a fast rank's next release from
 * reaching a slow rank's acquire. An intercommunicator's other side may not be checked, so for that it returns 0. */
__attribute__((always_inline)) static inline int meet(const char *routine, long communicator) {
    start_barrier_t *start = NEXT_OF(start_barrier_t, "PMPI_Ibarrier", NULL);
    test_t *test = NEXT_OF(test_t, "PMPI_Test", NULL);
    int is_inter = 1;
    tell(SEND, COLLECTIVES);
    NEXT_OF(test_inter_t, "PMPI_Comm_test_inter", NULL)(communicator, &is_inter);
    if (is_inter || !pass_barrier(routine, communicator, start, test)) return 0;
    tell(RECEIVE, COLLECTIVES);
    return pass_barrier(routine, communicator, start, test);
}

#define COLLECTIVE(name, nonblocking, communicator) \
    ROUTINE(name, const int has_met = meet(routine, communicator), if (!has_met) tell(RECEIVE, COLLECTIVES)) SENDS(nonblocking)

COLLECTIVE(Barrier, Ibarrier, a) COLLECTIVE(Bcast, Ibcast, e)
COLLECTIVE(Reduce, Ireduce, g) COLLECTIVE(Allreduce, Iallreduce, f)
COLLECTIVE(Reduce_scatter, Ireduce_scatter, f) COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, f)
COLLECTIVE(Scan, Iscan, f) COLLECTIVE(Exscan, Iexscan, f)
COLLECTIVE(Gather, Igather, h) COLLECTIVE(Gatherv, Igatherv, i)
COLLECTIVE(Scatter, Iscatter, h) COLLECTIVE(Scatterv, Iscatterv, i)
COLLECTIVE(Allgather, Iallgather, g) COLLECTIVE(Allgatherv, Iallgatherv, h)
COLLECTIVE(Alltoall, Ialltoall, g) COLLECTIVE(Alltoallv, Ialltoallv, i) COLLECTIVE(Alltoallw, Ialltoallw, i)
