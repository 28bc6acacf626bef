/* A thread with the smallest stack makes every kind of call, and leaves no descriptor for a child to inherit. */
#include "check.h"
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>

enum { WORDS = 20000, DEPTH = 40 };
static long out[WORDS], in[WORDS];
static window w;
static MPI_Datatype nested, column;
static MPI_Group origin, target;

static void transfers(int count, MPI_Datatype type) {
    const MPI_Aint at = w.start[next];
    MPI_Request request;
    MPI_Put(out, count, type, next, at, count, type, w.win), MPI_Win_flush(next, w.win);
    MPI_Accumulate(out, count, type, next, at, count, type, MPI_SUM, w.win), MPI_Win_flush_local_all(w.win);
    MPI_Get_accumulate(out, count, type, in, count, type, next, at, count, type, MPI_SUM, w.win), MPI_Win_flush_all(w.win);
    CHECK(in[0] == 2);
    MPI_Fetch_and_op(out, in, MPI_LONG, next, at, MPI_SUM, w.win), MPI_Win_flush(next, w.win);
    MPI_Compare_and_swap(out, out, in + 1, MPI_LONG, next, at, w.win), MPI_Win_flush(next, w.win);
    CHECK(in[0] == 3 && in[1] == 4);
    MPI_Rget(in, count, type, next, at, count, type, w.win, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(in[0] == 4);
}

static void *use_a_window(void *unused) {
    MPI_Win_fence(0, w.win), MPI_Put(out, 1, MPI_LONG, next, w.start[next], 1, MPI_LONG, w.win), MPI_Win_fence(0, w.win);
    MPI_Win_post(origin, 0, w.win), MPI_Win_start(target, 0, w.win), MPI_Win_complete(w.win), MPI_Win_wait(w.win);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, w.win);
    transfers(1, MPI_LONG), transfers(WORDS, MPI_LONG), transfers(1, column), transfers(1, nested);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK(MPI_Put(out, 1, MPI_LONG, ranks, 0, 1, MPI_LONG, w.win) == MPI_ERR_RANK);
    MPI_Win_unlock(next, w.win);
    return unused;
}

static void *open_one(void *kind) { return w = open_window(*(int *)kind, sizeof out), NULL; }
static void *close_it(void *unused) { return close_window(w), unused; }

static void on_a_small_stack(void *(*work)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    CHECK(!pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN > 16384 ? PTHREAD_STACK_MIN : 16384));
    CHECK(!pthread_create(&thread, &attributes, work, argument) && !pthread_join(thread, NULL));
    pthread_attr_destroy(&attributes);
}

/* The node's shared memory, and peers' private memory. */
static void our_descriptors_close_on_exec(void) {
    int found = 0;
    for (int fd = 3; fd < 1024; fd++) {
        char path[32], name[256] = {0};
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, name, sizeof name - 1) < 0 || (!strstr(name, "memfd:farside") && strncmp(name, "/proc/", 6))) continue;
        found++;
        CHECK(fcntl(fd, F_GETFD) & FD_CLOEXEC);
    }
    CHECK(found > 0);
}

int main(void) {
    start();
    origin = only(previous), target = only(next);
    for (int i = 0; i < WORDS; i++) out[i] = 1;
    MPI_Type_vector(WORDS / 2, 1, 2, MPI_LONG, &column), MPI_Type_commit(&column), MPI_Type_vector(2, 1, 2, MPI_LONG, &nested);
    for (int i = 0; i < DEPTH; i++) {
        MPI_Datatype inner = nested;
        MPI_Type_contiguous(1, inner, &nested), MPI_Type_free(&inner);
    }
    MPI_Type_commit(&nested);
    EACH_KIND(kind) on_a_small_stack(open_one, &kind), on_a_small_stack(use_a_window, NULL), on_a_small_stack(close_it, NULL);
    our_descriptors_close_on_exec();
    MPI_Type_free(&column), MPI_Type_free(&nested), MPI_Group_free(&origin), MPI_Group_free(&target);
    return finish();
}
