/* Usage: threaded [race]. Threads that communicate at once, for a sanitizer to watch. With an argument, they also race. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>

enum { THREADS = 2, ROUNDS = 50, LONG = 40000 };
static char *inbox;
static uint64_t arrived[THREADS], taken[THREADS];
static long total, one = 1;
static int races;
static volatile int unguarded;

static void *work(void *argument) {
    const long thread = (long)argument;
    char *mine = inbox + thread * LONG, *message = malloc(LONG);
    if (races) unguarded++;
    for (int round = 1; round <= ROUNDS; round++) {
        const size_t len = round % 2 ? 300 : LONG;
        memset(message, round, len);
        shmem_putmem_signal(mine, message, len, arrived + thread, 1, SHMEM_SIGNAL_ADD, next);
        shmem_signal_wait_until(arrived + thread, SHMEM_CMP_GE, round);
        CHECK(mine[0] == round && mine[len - 1] == round);
        shmem_getmem(message, mine, len, me);
        CHECK(message[len - 1] == round);
        shmem_signal_add(taken + thread, 1, previous);
        shmem_signal_wait_until(taken + thread, SHMEM_CMP_GE, round);
    }
    free(message);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[THREADS];
    shmem_req_h request;
    races = argc > 1 && argv[1];
    start_with(SHMEM_THREAD_MULTIPLE);
    inbox = shmem_malloc(THREADS * LONG);
    for (long thread = 0; thread < THREADS; thread++) pthread_create(threads + thread, NULL, work, (void *)thread);
    for (int round = 0; round < ROUNDS; round++) {
        shmemx_long_sum_reduce_nb(SHMEM_TEAM_WORLD, &total, &one, 1, &request);
        shmem_req_wait(&request);
        CHECK(total == pes);
    }
    for (int thread = 0; thread < THREADS; thread++) pthread_join(threads[thread], NULL);
    return finish();
}
