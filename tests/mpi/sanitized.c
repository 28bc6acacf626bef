/* A correct program for sanitizers, or with an argument, one whose mistake they must still find. */
#include "check.h"
#include <pthread.h>

enum { WORDS = 9000, THREADS = 2 };
static long out[WORDS];
static volatile long shared;

static void *add(void *argument) {
    const window *w = argument;
    MPI_Accumulate(out, WORDS, MPI_LONG, next, w->start[next], WORDS, MPI_LONG, MPI_SUM, w->win), MPI_Win_flush(next, w->win);
    return NULL;
}

static void *race(void *unused) { return shared++, unused; }

int main(int argc, char **argv) {
    pthread_t threads[THREADS];
    start();
    if (argc > 1 && !strcmp(argv[1], "thread"))
        pthread_create(threads, NULL, race, NULL), usleep(50000), shared++, pthread_join(threads[0], NULL);
    for (int i = 0; i < WORDS; i++) out[i] = i;
    EACH_KIND(kind) {
        window w = open_window(kind, sizeof out);
        long *in = malloc(sizeof out);
        MPI_Win_fence(0, w.win), MPI_Put(out, WORDS, MPI_LONG, next, w.start[next], WORDS, MPI_LONG, w.win), MPI_Win_fence(0, w.win);
        MPI_Win_lock_all(0, w.win);
        for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, add, &w);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
        MPI_Get(in, WORDS, MPI_LONG, next, w.start[next], WORDS, MPI_LONG, w.win), MPI_Win_unlock_all(w.win), MPI_Barrier(comm);
        for (int i = 0; i < WORDS; i++) CHECK(in[i] == (1 + THREADS) * i && ((long *)w.memory)[i] == in[i]);
        if (argc > 1 && !strcmp(argv[1], "address")) shared = in[WORDS + argc - 2];
        free(in), close_window(w);
    }
    return finish();
}
