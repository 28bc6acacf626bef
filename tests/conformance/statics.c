/* The program's variables are symmetric, cost nothing until touched, and are private after a fork. */
#include "check.h"
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

long in_data[3] = {11, 22, 33};
static char huge[200 << 20];
static const long constants[3] = {5, 6, 7};
static int set_by_child_handler;

static void child_handler(void) { set_by_child_handler = 1; }

static void forks(void) {
    long *block = shmem_calloc(1, sizeof *block);
    int go[2], status;
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    if (child == 0) {
        char byte;
        int is_right = read(go[0], &byte, 1) == 1 && in_data[0] == 11 && huge[150 << 20] == 9 && set_by_child_handler;
        in_data[2] = *block = huge[7 << 20] = 99;
        free(malloc(1 << 16));
        if (fork() == 0) _exit(in_data[2] != 99);
        wait(&status);
        exit(!is_right || status);
    }
    in_data[0] = 12;
    CHECK(write(go[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(in_data[2] == 33 && *block == 0 && huge[7 << 20] == 0 && !set_by_child_handler);
    CHECK(system("exit 0") == 0);
    shmem_barrier_all();
    CHECK(shmem_long_g(in_data, next) == 12);
}

int main(void) {
    huge[150 << 20] = 9;
    pthread_atfork(NULL, NULL, child_handler);
    long before = resident_kib();
    start();
    CHECK(shmem_long_g(in_data + 2, next) == 33 && shmem_char_g(huge + (150 << 20), next) == 9);
    CHECK(shmem_long_g(constants + 1, next) == 6);
    shmem_long_p(in_data + 1, me, next);
    shmem_char_p(huge + sizeof huge - 1, 1, next);
    shmem_barrier_all();
    CHECK(in_data[1] == previous && huge[sizeof huge - 1] == 1);

    long on_stack = 0, *private = malloc(8);
    *private = 0;
    CHECK(shmem_ptr(in_data, me) == in_data && (!is_near(next) || *(long *)shmem_ptr(in_data + 1, next) == me));
    CHECK(shmem_addr_accessible(huge, next) && !shmem_addr_accessible(huge, pes));
    CHECK(!shmem_addr_accessible(&on_stack, next) && !shmem_ptr(private, next) && !shmem_ptr(NULL, next));
    free(private);
    forks();
    /* The limit is higher across nodes, because the network's library uses memory too. */
    CHECK((resident_kib() - before) * 1024 < (shmem_team_n_pes(SHMEM_TEAM_SHARED) == pes ? 1024 * sysconf(_SC_PAGESIZE) : 150 << 20));
    return finish();
}
