/* Every way to synchronise, on every flavour of window and on several communicators. */
#include "check.h"
#include <pthread.h>

enum { LONG = 70000, ROUNDS = 50, THREADS = 3 };
static long out[LONG], in[LONG];

static void fill(long round, int count) {
    for (int i = 0; i < count; i++) out[i] = round * 1000003 + me * LONG + i;
}

static void check_from(const long *words, long round, int rank, int count) {
    for (int i = 0; i < count; i++) CHECK(words[i] == round * 1000003 + rank * LONG + i);
}

static void fences(window w) {
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win);
    for (int count = 1, round = 1; count <= LONG; count *= 41, round++) {
        fill(round, count);
        MPI_Put(out, count, MPI_LONG, next, w.start[next], count, MPI_LONG, w.win);
        MPI_Put(out, count, MPI_LONG, MPI_PROC_NULL, 0, count, MPI_LONG, w.win);
        MPI_Win_fence(0, w.win);
        check_from(w.memory, round, previous, count);
        MPI_Get(in, count, MPI_LONG, next, w.start[next], count, MPI_LONG, w.win);
        MPI_Win_fence(0, w.win);
        check_from(in, round, me, count);
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
}

static void posts_and_starts(window w) {
    MPI_Group origin = only(previous), target = only(next);
    for (int round = 0; round < ROUNDS; round++) {
        int is_over = 0;
        fill(round, 9);
        MPI_Win_post(origin, 0, w.win);
        MPI_Win_start(target, 0, w.win);
        MPI_Put(out, 9, MPI_LONG, next, w.start[next], 9, MPI_LONG, w.win);
        MPI_Win_complete(w.win);
        if (round % 2) MPI_Win_wait(w.win);
        else while (!is_over) MPI_Win_test(w.win, &is_over);
        check_from(w.memory, round, previous, 9);
    }
    /* No put reaches the target before its late MPI_Win_post. */
    if (me == 0) usleep(20000), check_from(w.memory, ROUNDS - 1, previous, 9);
    MPI_Win_post(origin, 0, w.win), MPI_Win_start(target, 0, w.win);
    /* Once the start has returned, the put needs nothing of its target, which waits here for this rank. */
    fill(77, LONG);
    MPI_Put(out, LONG, MPI_LONG, next, w.start[next], LONG, MPI_LONG, w.win);
    MPI_Barrier(comm);
    /* One test is enough once the origin is known to have completed. */
    int is_over;
    MPI_Win_complete(w.win), MPI_Barrier(comm), MPI_Win_test(w.win, &is_over);
    CHECK(is_over);
    check_from(w.memory, 77, previous, LONG);
    MPI_Win_post(MPI_GROUP_EMPTY, 0, w.win), MPI_Win_start(MPI_GROUP_EMPTY, 0, w.win);
    MPI_Win_complete(w.win), MPI_Win_wait(w.win);
    MPI_Group_free(&origin), MPI_Group_free(&target);
}

static void clear(window w) {
    MPI_Barrier(comm);
    memset(w.memory, 0, 8 * sizeof(long));
    MPI_Barrier(comm);
}

/* A writer keeps two words equal, and a reader never sees them differ. */
static void locks_exclude(window w) {
    clear(w);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        for (int i = 0; i < 2; i++) {
            MPI_Get(in, 1, MPI_LONG, 0, w.start[0] + 8 * i, 1, MPI_LONG, w.win), MPI_Win_flush_local(0, w.win);
            in[0]++;
            MPI_Put(in, 1, MPI_LONG, 0, w.start[0] + 8 * i, 1, MPI_LONG, w.win), MPI_Win_flush(0, w.win);
        }
        MPI_Win_unlock(0, w.win);
        if (round % 2) MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win);
        else MPI_Win_lock_all(0, w.win);
        MPI_Get(in, 2, MPI_LONG, 0, w.start[0], 2, MPI_LONG, w.win);
        if (round % 2) MPI_Win_unlock(0, w.win);
        else MPI_Win_unlock_all(w.win);
        CHECK(in[0] == in[1] && in[0] > round);
    }
    MPI_Barrier(comm);
    CHECK(me != 0 || *(long *)w.memory == ROUNDS * ranks);
}

static void *count_up(void *argument) {
    const window *w = argument;
    for (int round = 0; round < ROUNDS; round++) {
        const long ones[3] = {1, 1, 1};
        long seen, old = 0, new;
        MPI_Accumulate(ones, 3, MPI_LONG, 0, w->start[0], 3, MPI_LONG, MPI_SUM, w->win);
        MPI_Fetch_and_op(ones, &seen, MPI_LONG, 0, w->start[0], MPI_SUM, w->win);
        MPI_Win_flush_local_all(w->win);
        for (seen = 0, old = -1; seen != old; MPI_Win_flush(0, w->win)) {
            old = seen, new = old + 1;
            MPI_Compare_and_swap(&new, &old, &seen, MPI_LONG, 0, w->start[0] + 8, w->win);
        }
    }
    return NULL;
}

static void atomics_are_exact_among_threads(window w) {
    pthread_t threads[THREADS];
    clear(w);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, w.win);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, count_up, &w);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    MPI_Win_unlock_all(w.win);
    MPI_Barrier(comm);
    const long *words = w.memory, each = THREADS * ROUNDS * ranks;
    CHECK(me != 0 || (words[0] == 2 * each && words[1] == 2 * each && words[2] == each));
}

/* Long, strided and single accumulates meet on the same words, on both sides of the bounds of Farside's spinlocks. */
static void atomics_of_any_length_are_exact(window w) {
    enum { WORDS = 3000, STRIDE = 600 };
    MPI_Datatype column;
    MPI_Type_vector(WORDS / STRIDE, 1, STRIDE, MPI_LONG, &column), MPI_Type_commit(&column);
    for (int i = 0; i < WORDS; i++) out[i] = 1;
    MPI_Barrier(comm), memset(w.memory, 0, WORDS * sizeof(long)), MPI_Barrier(comm);
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Accumulate(out, WORDS, MPI_LONG, 0, w.start[0], WORDS, MPI_LONG, MPI_SUM, w.win);
        MPI_Accumulate(out, WORDS / STRIDE, MPI_LONG, 0, w.start[0], 1, column, MPI_SUM, w.win);
        for (int i = 0; i < WORDS; i += STRIDE) MPI_Accumulate(out, 1, MPI_LONG, 0, w.start[0] + 8 * i, 1, MPI_LONG, MPI_SUM, w.win);
        MPI_Win_flush(0, w.win);
    }
    MPI_Win_unlock_all(w.win), MPI_Type_free(&column), MPI_Barrier(comm);
    for (int i = 0; me == 0 && i < WORDS; i++) CHECK(((long *)w.memory)[i] == (i % STRIDE ? 1 : 3) * ROUNDS * ranks);
}

static void requests(window w) {
    MPI_Request request;
    MPI_Status status;
    int is_cancelled;
    MPI_Barrier(comm), MPI_Win_lock_all(0, w.win);
    fill(5, LONG);
    MPI_Rput(out, LONG, MPI_LONG, next, w.start[next], LONG, MPI_LONG, w.win, &request), MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(!is_cancelled && request == MPI_REQUEST_NULL);
    memset(out, 0, sizeof out), MPI_Win_flush_all(w.win);
    MPI_Rget(in, LONG, MPI_LONG, next, w.start[next], LONG, MPI_LONG, w.win, &request), MPI_Wait(&request, &status);
    check_from(in, 5, me, LONG);
    /* Accumulates keep their order with no flush. */
    fill(6, LONG);
    MPI_Raccumulate(out, LONG, MPI_LONG, next, w.start[next], LONG, MPI_LONG, MPI_REPLACE, w.win, &request);
    MPI_Wait(&request, &status);
    MPI_Rget_accumulate(NULL, 0, MPI_DATATYPE_NULL, in, LONG, MPI_LONG, next, w.start[next], LONG, MPI_LONG, MPI_NO_OP, w.win, &request);
    MPI_Wait(&request, &status);
    check_from(in, 6, me, LONG);
#if MPI_VERSION >= 4
    fill(7, 5), MPI_Win_flush(next, w.win);
    MPI_Put_c(out, 5, MPI_LONG, next, w.start[next], 5, MPI_LONG, w.win), MPI_Win_flush(next, w.win);
    MPI_Rget_c(in, 5, MPI_LONG, next, w.start[next], 5, MPI_LONG, w.win, &request), MPI_Wait(&request, &status);
    check_from(in, 7, me, 5);
#endif
    MPI_Win_unlock_all(w.win);
}

/* Rank 0 makes no call of MPI until every other rank has locked it, added to it and unlocked it. */
static void the_target_may_stay_away(window w) {
    const long one = 1;
    clear(w);
    while (me == 0 && __atomic_load_n((long *)w.memory, __ATOMIC_ACQUIRE) < 2 * (ranks - 1)) usleep(100);
    for (int round = 0; me != 0 && round < 2; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        MPI_Fetch_and_op(&one, in, MPI_LONG, 0, w.start[0], MPI_SUM, w.win);
        MPI_Win_unlock(0, w.win);
    }
}

/* Rank 1 enters the fence, or sets the flag, only after a send that needs rank 0's library. */
static void waiting_and_polling_let_the_host_go_on(window w) {
    for (int polls = 0; polls < 2 && ranks > 1; polls++) {
        MPI_Request request = MPI_REQUEST_NULL;
        const long one = 1;
        clear(w);
        if (me == 0) MPI_Irecv(in, LONG, MPI_LONG, 1, 0, comm, &request);
        if (me == 1) usleep(2000), MPI_Ssend(out, LONG, MPI_LONG, 0, 0, comm);
        if (polls) {
            MPI_Win_lock_all(0, w.win);
            if (me == 1) MPI_Accumulate(&one, 1, MPI_LONG, 0, w.start[0], 1, MPI_LONG, MPI_SUM, w.win);
            while (me == 0 && !*(volatile long *)w.memory) MPI_Win_sync(w.win);
            MPI_Win_unlock_all(w.win);
        } else MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

/* The free does not return while a late peer still writes. */
static void freeing_synchronises(void) {
    long word = 0, value = 42;
    MPI_Win win;
    MPI_Win_create(&word, sizeof word, sizeof word, MPI_INFO_NULL, comm, &win);
    if (me == 0) usleep(20000);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win), MPI_Put(&value, 1, MPI_LONG, next, 0, 1, MPI_LONG, win), MPI_Win_unlock(next, win);
    MPI_Win_free(&win);
    CHECK(word == 42);
}

/* Each rank has two units, and a unit of its own size. */
static void ranks_may_differ_in_size_and_unit(void) {
    long *words = calloc(2 * (me + 1), sizeof(long)), value = 10 + me;
    MPI_Win win;
    MPI_Win_create(words, 2 * (me + 1) * sizeof(long), (me + 1) * sizeof(long), MPI_INFO_NULL, comm, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN), MPI_Win_fence(0, win);
    CHECK(MPI_Put(&value, 1, MPI_LONG, next, 1, 1, MPI_LONG, win) == MPI_SUCCESS);
    CHECK(MPI_Put(&value, 1, MPI_LONG, next, 2, 1, MPI_LONG, win) == MPI_ERR_RMA_RANGE);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win), MPI_Win_free(&win);
    CHECK(words[me + 1] == 10 + previous);
    free(words);
}

int main(void) {
    MPI_Comm reversed;
    start();
    EACH_KIND(kind) {
        window w = open_window(kind, sizeof out);
        fences(w), posts_and_starts(w), locks_exclude(w), atomics_are_exact_among_threads(w), requests(w);
        atomics_of_any_length_are_exact(w), the_target_may_stay_away(w), waiting_and_polling_let_the_host_go_on(w);
        close_window(w);
    }
    freeing_synchronises(), ranks_may_differ_in_size_and_unit();
    MPI_Comm_split(MPI_COMM_WORLD, me == 1, -me, &reversed);
    for (int alone = 0; alone < 2; alone++) {
        use(alone ? MPI_COMM_SELF : reversed);
        EACH_KIND(kind) {
            window w = open_window(kind, sizeof out);
            fences(w), posts_and_starts(w), close_window(w);
        }
    }
    MPI_Comm_free(&reversed);
    return finish();
}
