/* Mistakes with a mailbox on two PEs, by name. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>

static shmemx_mailbox_t box;
static const char *mistake;
static long item, parcel, got;
#define IS(name) !strcmp(mistake, name)

static void handle(const void *items, size_t count, void *arg) {
    (void)items, (void)count, (void)arg;
    if (IS("nested")) shmemx_mailbox_drain(box);
    got = parcel; /* [read] */
}

static void *drain(void *unused) { return shmemx_mailbox_drain(box), unused; }

int main(int argc, char **argv) {
    pthread_t thread;
    mistake = argv[argc - 1];
    start_with(SHMEM_THREAD_MULTIPLE);
    shmemx_mailbox_create(SHMEM_TEAM_WORLD, sizeof item, handle, NULL, &box);
    if (me == 0) shmem_long_p(&parcel, 1, 1); /* [put] */
    if (!IS("unfenced")) shmem_quiet();
    if (me == 0) shmemx_mailbox_send(box, IS("null") ? NULL : &item, IS("pe") ? 2 : 1);
    while (me == 0 && IS("barrier")) shmemx_mailbox_send(box, &item, 1);
    if (IS("barrier")) shmem_barrier_all();
    if (IS("thread")) pthread_create(&thread, NULL, drain, NULL), pthread_join(thread, NULL);
    if (!IS("undrained")) shmemx_mailbox_destroy(box);
    if (IS("destroyed")) shmemx_mailbox_send(box, &item, 0);
    CHECK(got == me || IS("undrained"));
    return finish();
}
