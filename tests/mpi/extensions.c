/* The routines of farside_mpi.h. */
#include "check.h"
#include <farside_mpi.h>
#include <pthread.h>
#include <unistd.h>

enum { WORDS = 5000, ROUNDS = 40, THREADS = 3 };
static long out[WORDS], in[WORDS];

static void notifications(window w) {
    const long *words = w.memory;
    MPI_Count value;
    int count;
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK(MPIX_Win_set_num_notify(w.win, MPI_INFO_NULL, -1) == MPI_ERR_ARG && !MPIX_Win_set_num_notify(w.win, MPI_INFO_NULL, 3 + me));
    CHECK(!MPIX_Win_get_num_notify(w.win, next, &count) && count == 3 + next);
    MPI_Win_lock_all(0, w.win);
    CHECK(MPIX_Put_notify(out, 1, MPI_LONG, next, w.start[next], 1, MPI_LONG, count, w.win) == MPI_ERR_ARG);
    CHECK(MPIX_Put_notify(out, 1, MPI_LONG, next, w.start[next] - 8, 1, MPI_LONG, 0, w.win) == MPI_ERR_RMA_RANGE);
    for (long round = 1; round <= ROUNDS; round++) {
        const int len = round % 2 ? 1 : WORDS;
        for (int i = 0; i < len; i++) out[i] = round;
        CHECK(!MPIX_Put_notify(out, len, MPI_LONG, next, w.start[next], len, MPI_LONG, 0, w.win));
        CHECK(!MPIX_Win_wait_notify(w.win, 0, round) && words[0] == round && words[len - 1] == round);
        CHECK(!MPIX_Put_notify(NULL, 0, MPI_LONG, previous, 0, 0, MPI_LONG, 1, w.win));
        do MPIX_Win_reset_notify_value(w.win, 1, &value); while (value == 0);
        /* Once the target hears of the get, it may overwrite what was read. */
        CHECK(value == 1 && !MPIX_Get_notify(in, len, MPI_LONG, next, w.start[next], len, MPI_LONG, 2, w.win));
        do MPIX_Win_get_notify_value(w.win, 2, &value); while (value < round);
        memset(w.memory, 0, sizeof out);
        CHECK(!MPIX_Win_barrier(w.win) && in[0] == round && in[len - 1] == round);
    }
    MPI_Win_unlock_all(w.win);
}

static void *add_through_a_duplicate(void *argument) {
    const window *w = argument;
    MPI_Win own;
    long word;
    MPIX_Win_dup_with_info(w->win, MPI_INFO_NULL, &own);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, own);
        MPI_Get(&word, 1, MPI_LONG, 0, w->start[0], 1, MPI_LONG, own), MPI_Win_flush(0, own);
        word++;
        MPI_Put(&word, 1, MPI_LONG, 0, w->start[0], 1, MPI_LONG, own), MPI_Win_unlock(0, own);
    }
    MPI_Win_free(&own);
    return NULL;
}

static void duplicates(window w) {
    pthread_t threads[THREADS];
    const long *words = w.memory, seven = 7;
    MPI_Win twin;
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, add_through_a_duplicate, &w);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    /* The parent's epoch covers a duplicate, and completes it. */
    MPIX_Win_dup_with_info(w.win, MPI_INFO_NULL, &twin);
    CHECK(MPI_Win_fence(0, twin) == MPI_ERR_RMA_FLAVOR);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, w.win);
    CHECK(!MPI_Put(&seven, 1, MPI_LONG, next, w.start[next] + 8, 1, MPI_LONG, twin));
    MPI_Win_unlock(next, w.win), MPI_Barrier(comm);
    CHECK(words[0] == (me ? 0 : THREADS * ROUNDS * ranks) && words[1] == 7);
    close_window(w);
    CHECK(MPI_Win_lock(MPI_LOCK_SHARED, next, 0, twin) == MPI_ERR_WIN && !MPI_Win_free(&twin));
}

static void *meet(void *w) {
    CHECK(!MPIX_Win_barrier(((window *)w)->win));
    return NULL;
}

/* Rank 1 reaches the barrier only after rank 0, which has a thread in it, has posted. */
static void a_barrier_holds_up_no_other_thread(void) {
    window w = open_window(ALLOCATE, 8);
    pthread_t thread;
    MPI_Group all, peer;
    MPI_Comm_group(comm, &all), MPI_Group_incl(all, 1, (int[]){me == 0}, &peer);
    if (me == 0) pthread_create(&thread, NULL, meet, &w), usleep(20000), MPI_Win_post(peer, 0, w.win), MPI_Win_wait(w.win), pthread_join(thread, NULL);
    if (me == 1) MPI_Win_start(peer, 0, w.win), MPI_Win_complete(w.win);
    if (me > 0) meet(&w);
    MPI_Group_free(&all), MPI_Group_free(&peer), close_window(w);
}

/* An origin buffer that is shorter than the target's still fetches and adds in one step. */
static void short_operands_are_atomic(void) {
    enum { ADDS = 2000 };
    window w = open_window(ALLOCATE, 16);
    long one = 1, old[2], sum = 0, total = ADDS * ranks;
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < ADDS; i++)
        MPI_Get_accumulate(&one, 1, MPI_LONG, old, 2, MPI_LONG, 0, 0, 2, MPI_LONG, MPI_SUM, w.win), MPI_Win_flush(0, w.win), sum += old[0];
    MPI_Win_unlock_all(w.win), MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, comm);
    CHECK(sum == total * (total - 1) / 2);
    close_window(w);
}

static void handles(int is_shared) {
    char mine[MPIX_MAX_MEMHANDLE_SIZE], theirs[MPIX_MAX_MEMHANDLE_SIZE], later[MPIX_MAX_MEMHANDLE_SIZE];
    long private[4] = {0}, *words = private, got = -1;
    const long five[5] = {5, 5, 5, 5, 5};
    int len;
    MPI_Win parent, view, none;
    if (is_shared) MPI_Alloc_mem(32, MPI_INFO_NULL, &words), memset(words, 0, 32);
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &parent), MPI_Win_set_errhandler(parent, MPI_ERRORS_RETURN);
    CHECK(!MPIX_Memhandle_create(words, 32, MPI_INFO_NULL, parent, mine, &len) && len <= MPIX_MAX_MEMHANDLE_SIZE);
    MPI_Sendrecv(mine, len, MPI_BYTE, previous, 0, theirs, len, MPI_BYTE, next, 0, comm, MPI_STATUS_IGNORE);
    CHECK(MPIX_Win_from_memhandle(theirs, 33, 8, MPI_INFO_NULL, next, parent, &none) == MPI_ERR_RMA_RANGE);
    CHECK(!MPIX_Win_from_memhandle(theirs, 32, 8, MPI_INFO_NULL, next, parent, &view));
    theirs[25] ^= 1;
    CHECK(MPIX_Win_from_memhandle(theirs, 32, 8, MPI_INFO_NULL, next, parent, &none) == MPI_ERR_ARG);
    MPI_Win_lock_all(0, parent);
    CHECK(MPI_Put(five, 5, MPI_LONG, next, 0, 5, MPI_LONG, view) == MPI_ERR_RMA_RANGE);
    CHECK(!MPI_Accumulate(five, 2, MPI_LONG, next, 2, 2, MPI_LONG, MPI_SUM, view) && !MPIX_Win_barrier(parent));
    CHECK(words[1] == 0 && words[2] == 5 && words[3] == 5);

    /* The old handle stays stale, though a new one names the same memory. */
    CHECK(!MPIX_Memhandle_release(mine, parent) && MPIX_Memhandle_release(mine, parent) == MPI_ERR_ARG);
    CHECK(!MPIX_Memhandle_create(words, 32, MPI_INFO_NULL, parent, later, &len) && !MPIX_Win_barrier(parent));
    CHECK((MPI_Put(five, 1, MPI_LONG, next, 0, 1, MPI_LONG, view) | MPI_Win_flush(next, view)) == MPI_ERR_RMA_RANGE);
    CHECK((MPI_Get(&got, 1, MPI_LONG, next, 2, 1, MPI_LONG, view) | MPI_Win_flush(next, view)) == MPI_ERR_RMA_RANGE);
    /* A refused transfer is reported only by a flush of its own window and target. */
    MPI_Win twin;
    CHECK(!MPIX_Win_dup_with_info(parent, MPI_INFO_NULL, &twin));
    int code = MPI_Put(five, 1, MPI_LONG, next, 0, 1, MPI_LONG, view);
    usleep(20000);
    CHECK(!MPI_Win_flush_all(twin) && !MPI_Win_free(&twin) && (next == me || !MPI_Win_flush(me, parent)));
    CHECK((code | MPI_Win_flush(next, parent)) == MPI_ERR_RMA_RANGE);
    MPI_Count notified;
    MPIX_Win_set_num_notify(parent, MPI_INFO_NULL, 1);
    CHECK(MPIX_Put_notify(five, 1, MPI_LONG, next, 0, 1, MPI_LONG, 0, view) == MPI_ERR_RMA_RANGE && !MPIX_Win_barrier(parent));
    CHECK(!MPIX_Win_get_notify_value(parent, 0, &notified) && notified == 0);
    CHECK(!MPI_Win_unlock_all(parent) && !MPI_Win_free(&view) && !MPI_Win_free(&parent) && words[0] == 0 && got == -1);
    if (is_shared) MPI_Free_mem(words);
}

static void queries(window w, int is_denied) {
    const int is_private = w.kind == CREATE || w.kind == DYNAMIC;
    int progress;
    MPI_Aint size;
    long *theirs;
    ((long *)w.memory)[2] = me + 1;
    MPIX_Win_barrier(w.win);
    CHECK(!MPIX_Win_query_progress(w.win, next, MPIX_SYNC_LOCK, MPIX_RMA_ACCUMULATE, MPI_DOUBLE, MPI_PROD, &progress));
    const int needs_agent = next != me && (has_nodes() || (is_denied && (is_private || is_dynamic(w.kind))));
    CHECK(progress == (needs_agent ? MPIX_PROGRESS_AGENT : MPIX_PROGRESS_HARDWARE));
    CHECK(MPIX_Win_query_progress(w.win, next, MPIX_SYNC_FENCE, MPIX_RMA_ACCUMULATE, MPI_DOUBLE, MPI_BOR, &progress) == MPI_ERR_OP);
    const int code = MPIX_Win_shared_query_at(w.win, next, w.start[next] + 16, &size, &theirs);
    if (!is_dynamic(w.kind)) CHECK(code == MPI_ERR_RMA_FLAVOR);
    else if (next != me && (is_private || has_nodes())) CHECK(!code && size == 0);
    else CHECK(!code && size == sizeof out - 16 && *theirs == next + 1);
}

/* Between nodes, every rank is one. */
int main(int argc, char **argv) {
    start();
    EACH_KIND(kind) {
        window w = open_window(kind, sizeof out);
        notifications(w), queries(w, argc > 1 && !strcmp(argv[1], "denied")), duplicates(w);
    }
    handles(0), handles(1), short_operands_are_atomic();
    if (ranks > 1) a_barrier_holds_up_no_other_thread();
    return finish();
}
