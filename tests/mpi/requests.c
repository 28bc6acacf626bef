/* Transfers that are under way. It runs on two virtual nodes, and stops rank 1 to show what does not wait for it.
 * With the argument `rdma`, the puts and gets must also complete meanwhile. */
#include "../conformance/stop.h"
#include "check.h"
#include <farside_mpi.h>

enum { COUNT = 256, WORDS = 40000, BYTES = WORDS * sizeof(long) };
static int process;

/* Rank 1's words hold their indices. */
static window open_numbered(int kind) {
    window w = open_window(kind, BYTES);
    for (long i = 0; i < WORDS; i++) ((long *)w.memory)[i] = i;
    MPI_Barrier(comm);
    MPI_Win_lock_all(0, w.win);
    return w;
}

static void close_numbered(window w) {
    MPI_Win_unlock_all(w.win);
    close_window(w);
}

static void no_request_waits_for_the_one_before(int kind) {
    window w = open_numbered(kind);
    static long got[COUNT], added[COUNT], fetched[COUNT], swapped[COUNT];
    MPI_Request gets[COUNT], adds[COUNT + 1];
    long one = 1;
    int flag, index, indices[COUNT + 1];
    if (me == 0) {
        /* The first transfer to a dynamic window looks its memory up. */
        MPI_Fetch_and_op(NULL, got, MPI_LONG, 1, w.start[1], MPI_NO_OP, w.win);
        MPI_Win_flush(1, w.win);
        stop(process);
        for (long i = 0; i < COUNT; i++) {
            MPI_Aint at = w.start[1] + i * sizeof(long), row = COUNT * sizeof(long);
            long expected = 3 * COUNT + i;
            MPI_Rget(got + i, 1, MPI_LONG, 1, at, 1, MPI_LONG, w.win, gets + i);
            MPI_Rget_accumulate(&one, 1, MPI_LONG, added + i, 1, MPI_LONG, 1, at + row, 1, MPI_LONG, MPI_SUM, w.win, adds + i);
            MPI_Fetch_and_op(&one, fetched + i, MPI_LONG, 1, at + 2 * row, MPI_SUM, w.win);
            MPI_Compare_and_swap(&one, &expected, swapped + i, MPI_LONG, 1, at + 3 * row, w.win);
        }
        MPI_Test(adds, &flag, MPI_STATUS_IGNORE);
        CHECK(!flag);
        MPI_Request_get_status(adds[1], &flag, MPI_STATUS_IGNORE);
        CHECK(!flag);
        MPI_Status statuses[COUNT + 1];
        MPI_Testall(COUNT, adds, &flag, statuses);
        CHECK(!flag);
        MPI_Testany(COUNT, adds, &index, &flag, MPI_STATUS_IGNORE);
        CHECK(!flag && index == MPI_UNDEFINED);
        MPI_Testsome(COUNT, adds, &index, indices, statuses);
        CHECK(index == 0);
        MPI_Isend(&one, 1, MPI_LONG, MPI_PROC_NULL, 0, comm, adds + COUNT);
        MPI_Testany(COUNT + 1, adds, &index, &flag, MPI_STATUS_IGNORE);
        CHECK(flag && index == COUNT);
        resume();

        for (flag = 0; !flag;) MPI_Test(gets + 9, &flag, MPI_STATUS_IGNORE);
        CHECK(got[9] == 9 && gets[9] == MPI_REQUEST_NULL);
        MPI_Waitany(COUNT, adds, &index, MPI_STATUS_IGNORE);
        CHECK(added[index] == COUNT + index);
        MPI_Waitall(COUNT, gets, statuses), MPI_Waitall(COUNT, adds, statuses);
        for (long i = 0; i < COUNT; i++) CHECK(got[i] == i && added[i] == COUNT + i);
        MPI_Win_flush_local(1, w.win);
        for (long i = 0; i < COUNT; i++) CHECK(fetched[i] == 2 * COUNT + i && swapped[i] == 3 * COUNT + i);
    }
    close_numbered(w);
}

/* Each rank starts before it posts. */
static void a_start_returns_at_once(void) {
    window w = open_window(ALLOCATE, sizeof(long));
    MPI_Group other = only(next);
    long value = 10 + me;
    MPI_Win_start(other, 0, w.win);
    MPI_Barrier(comm);
    MPI_Win_post(other, 0, w.win);
    MPI_Put(&value, 1, MPI_LONG, next, 0, 1, MPI_LONG, w.win);
    MPI_Win_complete(w.win), MPI_Win_wait(w.win);
    CHECK(*(long *)w.memory == 10 + previous);
    MPI_Group_free(&other);
    close_window(w);
}

/* The first round fetches the keys. */
static void there_and_back(MPI_Win win, MPI_Aint start) {
    static long source[WORDS], dest[WORDS], value;
    MPI_Datatype rows;
    MPI_Type_vector(20, 100, 300, MPI_LONG, &rows), MPI_Type_commit(&rows);
    for (int round = 0; me == 0 && round < 2; round++) {
        if (round == 1) stop(process);
        for (int count = WORDS; count > 0; count /= 20) {
            int is_strided = count == 2000;
            MPI_Request request;
            for (int i = 0; i < count; i++) source[i] = --value;
            MPI_Put(source, count, MPI_LONG, 1, start, is_strided ? 1 : count, is_strided ? rows : MPI_LONG, win);
            MPI_Win_flush(1, win);
            MPI_Rget(dest, count, MPI_LONG, 1, start, is_strided ? 1 : count, is_strided ? rows : MPI_LONG, win, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK(!memcmp(source, dest, count * sizeof(long)));
        }
        if (round == 1) resume();
    }
    MPI_Type_free(&rows);
    MPI_Barrier(comm);
}

static void the_nic_serves_a_memory_handle(void) {
    window w = open_numbered(DYNAMIC);
    char handle[MPIX_MAX_MEMHANDLE_SIZE];
    int length;
    MPI_Win view;
    if (me == 1) MPIX_Memhandle_create(w.memory, BYTES, MPI_INFO_NULL, w.win, handle, &length);
    MPI_Bcast(handle, sizeof handle, MPI_BYTE, 1, comm);
    MPIX_Win_from_memhandle(handle, BYTES, 1, MPI_INFO_NULL, 1, w.win, &view);
    there_and_back(view, 0);
    MPI_Win_free(&view);
    if (me == 1) MPIX_Memhandle_release(handle, w.win);
    close_numbered(w);
}

/* A block this large gets new pages at the same address each time. */
static void freed_memory_is_not_reached_by_an_old_key(void) {
    enum { LARGE = 16 << 20 };
    static long source[WORDS];
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &win);
    MPI_Win_lock_all(0, win);
    for (long round = 1; round <= 3; round++) {
        long *memory;
        MPI_Aint address;
        MPI_Alloc_mem(LARGE, MPI_INFO_NULL, &memory), MPI_Win_attach(win, memory, LARGE), MPI_Get_address(memory, &address);
        MPI_Sendrecv_replace(&address, 1, MPI_AINT, previous, 0, next, 0, comm, MPI_STATUS_IGNORE);
        source[WORDS - 1] = round;
        MPI_Put(source, WORDS, MPI_LONG, next, address, WORDS, MPI_LONG, win);
        MPI_Win_flush(next, win);
        MPI_Barrier(comm);
        CHECK(memory[WORDS - 1] == round);
        MPI_Win_detach(win, memory), MPI_Free_mem(memory);
    }
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
}

int main(int argc, char **argv) {
    (void)argv;
    start();
    CHECK(ranks == 2 && has_nodes());
    process = getpid();
    MPI_Bcast(&process, 1, MPI_INT, 1, comm);
    for (int kind = ALLOCATE; kind <= DYNAMIC; kind++) no_request_waits_for_the_one_before(kind);
    a_start_returns_at_once();
    freed_memory_is_not_reached_by_an_old_key();
    if (argc > 1) {
        EACH_KIND(kind) {
            window w = open_numbered(kind);
            there_and_back(w.win, w.start[1]);
            close_numbered(w);
        }
        the_nic_serves_a_memory_handle();
    }
    return finish();
}
