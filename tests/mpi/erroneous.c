/* Erroneous calls get their error class and change nothing, and their correct neighbours succeed. */
#include "check.h"

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

#define OK(call) CHECK((call) == MPI_SUCCESS)
#define FAILS(class, call) CHECK(class_of(call) == (class))

static const long one = 1;
static MPI_Group origin, target;

static int put(window w) { return MPI_Put(&one, 1, MPI_LONG, next, w.start[next], 1, MPI_LONG, w.win); }

static void no_lock_is_taken(window w) {
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_lock(MPI_LOCK_SHARED, next, 0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_lock_all(0, w.win));
}

static void nothing_is_flushed(window w) {
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush(next, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush_local(next, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush_all(w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush_local_all(w.win));
}

static void after_a_start(window w) {
    OK(MPI_Win_post(origin, 0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_fence(0, w.win));
    OK(MPI_Win_start(target, 0, w.win));
    no_lock_is_taken(w), nothing_is_flushed(w);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_fence(0, w.win));
    OK(put(w));
    OK(MPI_Win_complete(w.win) || MPI_Win_wait(w.win));
    FAILS(MPI_ERR_RMA_SYNC, put(w));
}

static void under_a_lock(window w, int is_of_all) {
    /* A fence that no transfer follows opens no epoch, and the lock leaves none behind. */
    OK(MPI_Win_fence(0, w.win));
    OK(is_of_all ? MPI_Win_lock_all(0, w.win) : MPI_Win_lock(MPI_LOCK_SHARED, next, 0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_fence(0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_start(target, 0, w.win));
    if (!is_of_all && ranks > 1) {
        FAILS(MPI_ERR_RMA_SYNC, MPI_Put(&one, 1, MPI_LONG, me, w.start[me], 1, MPI_LONG, w.win));
        FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush(me, w.win));
    }
    OK(put(w));
    OK(MPI_Win_flush_local_all(w.win) || MPI_Win_flush_all(w.win));
    OK(is_of_all ? MPI_Win_unlock_all(w.win) : MPI_Win_unlock(next, w.win));
    FAILS(MPI_ERR_RMA_SYNC, put(w));
    nothing_is_flushed(w);
}

static void after_a_fence(window w) {
    OK(MPI_Win_fence(0, w.win));
    nothing_is_flushed(w);
    OK(put(w));
    no_lock_is_taken(w), nothing_is_flushed(w);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_post(origin, 0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_start(target, 0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_free(&w.win));
    OK(MPI_Win_fence(0, w.win));
    after_a_start(w);
}

static void assertions(window w) {
    FAILS(MPI_ERR_ASSERT, MPI_Win_fence(MPI_MODE_NOCHECK, w.win));
    FAILS(MPI_ERR_ASSERT, MPI_Win_post(origin, MPI_MODE_NOSUCCEED, w.win));
    FAILS(MPI_ERR_ASSERT, MPI_Win_start(target, MPI_MODE_NOPUT, w.win));
    FAILS(MPI_ERR_ASSERT, MPI_Win_lock(MPI_LOCK_SHARED, next, MPI_MODE_NOSTORE, w.win));
    FAILS(MPI_ERR_ASSERT, MPI_Win_lock_all(-1, w.win));
    OK(MPI_Win_fence(MPI_MODE_NOSTORE | MPI_MODE_NOPUT | MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED, w.win));
    OK(MPI_Win_post(origin, MPI_MODE_NOCHECK | MPI_MODE_NOSTORE | MPI_MODE_NOPUT, w.win) || MPI_Barrier(comm));
    OK(MPI_Win_start(target, MPI_MODE_NOCHECK, w.win));
    OK(MPI_Win_complete(w.win) || MPI_Win_wait(w.win));
}

static void datatypes_and_operators(window w) {
    const MPI_Datatype refused[] = {MPI_FLOAT, MPI_DOUBLE, MPI_LONG_DOUBLE, MPI_C_FLOAT_COMPLEX, MPI_2INT};
    const MPI_Datatype taken[] = {MPI_BYTE, MPI_C_BOOL, MPI_SHORT, MPI_UINT32_T, MPI_AINT, MPI_COUNT, MPI_INTEGER, MPI_LOGICAL};
    const MPI_Aint at = w.start[next];
    long zeros[2] = {0}, old[2];
    MPI_Datatype derived;
    MPI_Request request;
    for (int i = 0; i < 5; i++) FAILS(MPI_ERR_TYPE, MPI_Compare_and_swap(zeros, zeros, old, refused[i], next, at, w.win));
    for (int i = 0; i < 8; i++) OK(MPI_Compare_and_swap(zeros, zeros, old, taken[i], next, at, w.win) || MPI_Win_flush(next, w.win));
    FAILS(MPI_ERR_OP, MPI_Accumulate(&one, 1, MPI_LONG, next, at, 1, MPI_LONG, MPI_NO_OP, w.win));
    FAILS(MPI_ERR_OP, MPI_Raccumulate(&one, 1, MPI_LONG, next, at, 1, MPI_LONG, MPI_NO_OP, w.win, &request));
    MPI_Type_contiguous(1, MPI_LONG, &derived), MPI_Type_set_name(derived, "one long");
    FAILS(MPI_ERR_TYPE, MPI_Put(&one, 1, derived, next, at, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_TYPE, MPI_Get(old, 1, MPI_LONG, next, at, 1, derived, w.win));
    MPI_Type_commit(&derived);
    OK(MPI_Get(old, 1, derived, next, at, 1, derived, w.win) || MPI_Win_flush(next, w.win));
    FAILS(MPI_ERR_TYPE, MPI_Fetch_and_op(&one, old, derived, next, at, MPI_SUM, w.win));
    FAILS(MPI_ERR_TYPE, MPI_Compare_and_swap(&one, zeros, old, derived, next, at, w.win));
    MPI_Type_free(&derived);
}

static void null_buffers(window w) {
    const MPI_Aint at = w.start[next];
    long word = 0;
    MPI_Aint address;
    MPI_Datatype column, absolute;
    MPI_Request request;
    MPI_Type_vector(2, 1, 2, MPI_INT, &column), MPI_Type_commit(&column);
    FAILS(MPI_ERR_BUFFER, MPI_Put(NULL, 1, MPI_LONG, next, at, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Put(NULL, 1, column, next, at, 2, MPI_INT, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Get(NULL, 1, MPI_LONG, next, at, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Rget(NULL, 1, MPI_LONG, next, at, 1, MPI_LONG, w.win, &request));
    FAILS(MPI_ERR_BUFFER, MPI_Accumulate(NULL, 1, MPI_LONG, next, at, 1, MPI_LONG, MPI_SUM, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Get_accumulate(&one, 1, MPI_LONG, NULL, 1, MPI_LONG, next, at, 1, MPI_LONG, MPI_SUM, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Fetch_and_op(NULL, &word, MPI_LONG, next, at, MPI_SUM, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Fetch_and_op(&one, NULL, MPI_LONG, next, at, MPI_SUM, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Compare_and_swap(NULL, &one, &word, MPI_LONG, next, at, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Compare_and_swap(&one, NULL, &word, MPI_LONG, next, at, w.win));
    FAILS(MPI_ERR_BUFFER, MPI_Compare_and_swap(&one, &one, NULL, MPI_LONG, next, at, w.win));
    OK(MPI_Put(NULL, 0, MPI_LONG, next, at, 0, MPI_LONG, w.win));
    OK(MPI_Fetch_and_op(NULL, &word, MPI_LONG, next, at, MPI_NO_OP, w.win) || MPI_Win_flush(next, w.win));
    CHECK(word == 1);
    word = 0, MPI_Get_address(&word, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, MPI_LONG, &absolute), MPI_Type_commit(&absolute);
    OK(MPI_Get(MPI_BOTTOM, 1, absolute, next, at, 1, MPI_LONG, w.win) || MPI_Win_flush(next, w.win));
    CHECK(*(volatile long *)&word == 1);
    MPI_Type_free(&column), MPI_Type_free(&absolute);
}

int main(void) {
    start();
    origin = only(previous), target = only(next);
    EACH_KIND(kind) {
        window w = open_window(kind, 16);
        MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
        nothing_is_flushed(w), after_a_start(w), under_a_lock(w, 0), under_a_lock(w, 1), after_a_fence(w), assertions(w);
        MPI_Barrier(comm), MPI_Win_lock_all(0, w.win), datatypes_and_operators(w), null_buffers(w), MPI_Win_unlock_all(w.win);
        OK(MPI_Win_fence(0, w.win));
        CHECK(((long *)w.memory)[0] == 1 && ((long *)w.memory)[1] == 0);
        close_window(w);
    }
    MPI_Group_free(&origin), MPI_Group_free(&target);
    return finish();
}
