/* Usage: process CASE. Programs that treat the descriptors and the threads of their process as their own. */
#define _GNU_SOURCE
#include "check.h"
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long one = 1, total;

static void talk_to_all(shmem_ctx_t context) {
    for (int pe = 0; pe < pes; pe++) CHECK(shmem_ctx_long_g(context, &one, pe) == 1);
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &total, &one, 1);
    CHECK(total == pes);
}

static int closed_streams(void) {
    int out = dup(1), err = dup(2);
    close(0), close(1), close(2);
    start();
    talk_to_all(SHMEM_CTX_DEFAULT);
    for (int line = 0; line < 100000; line++) printf("a line that goes nowhere\n");
    fflush(stdout), clearerr(stdout);
    int are_closed = fcntl(0, F_GETFD) + fcntl(1, F_GETFD) + fcntl(2, F_GETFD) == -3;
    dup2(out, 1), dup2(err, 2);
    CHECK(are_closed);
    talk_to_all(SHMEM_CTX_DEFAULT);
    return finish();
}

/* The program's own file takes every number that the library may have had. The test looks at that file. */
static int closes_all(void) {
    start();
    talk_to_all(SHMEM_CTX_DEFAULT);
    closefrom(3);
    int file = open("own", O_RDWR | O_CREAT, 0600);
    for (int fd = file + 1; fd < 900; fd++) dup2(file, fd);
    const size_t len = 40 << 20;
    for (int round = 0; round < 2; round++) {
        char *block = shmem_calloc(len, 1);
        CHECK(block && shmem_char_g(block + len - 1, next) == 0);
        shmem_char_p(block + len - 1, 1, next);
        /* The other PEs must not conclude that this one has died. */
        if (me == 0 && round == 0) sleep(1);
        shmem_free(block);
    }
    int status;
    if (fork() == 0) one = 2, _exit(total != pes || fcntl(899, F_GETFD) < 0);
    CHECK(wait(&status) > 0 && status == 0 && one == 1);
    return finish();
}

static int closes_all_after_finalize(void) {
    start();
    talk_to_all(SHMEM_CTX_DEFAULT);
    finish();
    /* UCX is still taking the last messages. */
    usleep(300000);
    closefrom(3);
    return sleep(1);
}

static int open_descriptors(void) {
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(directory));) count += entry->d_name[0] != '.';
    closedir(directory);
    return count - 1;
}

static int counts(void) { return open_descriptors(); }

static const char *self;

/* A child has no more descriptors than it would have had before init. */
static int children(void) {
    char command[4200];
    snprintf(command, sizeof command, "exec '%s' counts", self);
    int before = open_descriptors(), status;
    start();
    talk_to_all(SHMEM_CTX_DEFAULT);
    CHECK(open_descriptors() > before);
    status = system(command);
    /* The launcher's socket was open before init too. */
    CHECK(WEXITSTATUS(status) == before - 1);
    if (fork() == 0) _exit(open_descriptors());
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) <= before);
    talk_to_all(SHMEM_CTX_DEFAULT);
    return finish();
}

/* Over TCP each private context has sockets of its own. The program can still open a file afterwards. */
static int many_sockets(void) {
    start();
    for (int count = 0; count < 10; count++) {
        shmem_ctx_t context;
        CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &context) == 0);
        talk_to_all(context);
    }
    CHECK(open("/", O_RDONLY) >= 0);
    return finish();
}

/* Copying the table takes long enough for every thread to write meanwhile. */
static long table[1 << 22], counters[3];
static int stop;

static void *count_up(void *counter) {
    long steps = 0;
    for (; !__atomic_load_n(&stop, __ATOMIC_RELAXED); steps++) {
        __atomic_fetch_add((long *)counter, 1, __ATOMIC_RELAXED);
        if (counter == counters + 2) usleep(50);
    }
    return (void *)steps;
}

static void *sleep_once(void *polls) {
    return (void *)(long)(polls ? poll(NULL, 0, 700) : nanosleep(&(struct timespec){0, 700000000}, NULL));
}

/* One writer is plain, one blocks every signal, and one does too and mostly sleeps. Two threads must sleep on. */
static int threads_during_init(void) {
    pthread_t threads[5];
    sigset_t all, before;
    void *result;
    for (long i = 0; i < 1 << 22; i += 512) table[i] = i + 1;
    pthread_create(threads, NULL, count_up, counters);
    pthread_create(threads + 3, NULL, sleep_once, NULL), pthread_create(threads + 4, NULL, sleep_once, &stop);
    sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, &before);
    for (int i = 1; i < 3; i++) pthread_create(threads + i, NULL, count_up, counters + i);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    while (!__atomic_load_n(counters + 2, __ATOMIC_RELAXED)) continue;
    start_with(SHMEM_THREAD_MULTIPLE);
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < 5; i++) CHECK(pthread_join(threads[i], &result) == 0 && (long)result == (i < 3 ? counters[i] : 0));
    /* With a second thread, this needs the signal that the library has borrowed. */
    pthread_create(threads, NULL, sleep_once, NULL);
    CHECK(setuid(getuid()) == 0);
    CHECK(shmem_long_g(table + 512, next) == 513);
    return finish();
}

int main(int argc, char **argv) {
    self = argv[0];
#define CASE(name) if (argc > 1 && !strcmp(argv[1], #name)) return name()
    CASE(closed_streams); CASE(closes_all); CASE(closes_all_after_finalize);
    CASE(counts); CASE(children); CASE(many_sockets); CASE(threads_during_init);
    return 2;
}
