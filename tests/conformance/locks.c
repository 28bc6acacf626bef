/* Locks exclude, and serve in the order of arrival. */
#include "check.h"
#include <pthread.h>
#include <unistd.h>

static long in_statics, total;

static void excludes(long *lock) {
    total = 0;
    shmem_barrier_all();
    for (int round = 0; round < scaled(1000); round++) {
        if (round % 4) shmem_set_lock(lock);
        else while (shmem_test_lock(lock)) continue;
        shmem_long_p(&total, shmem_long_g(&total, 0) + 1, 0);
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&total, 0) == scaled(1000) * pes);
    shmem_barrier_all();
}

static void *add_once(void *lock) {
    shmem_set_lock(lock);
    shmem_long_p(&total, shmem_long_g(&total, 0) + 1, 0);
    shmem_clear_lock(lock);
    return NULL;
}

/* More threads of one PE wait at once than the lock's word has tickets for. */
static void excludes_many_threads(long *lock) {
    pthread_t threads[40];
    const int count = me == pes - 1 ? 40 : 1;
    total = 0;
    if (me == 0) shmem_set_lock(lock);
    shmem_barrier_all();
    for (int t = 0; t < count; t++) CHECK(!pthread_create(&threads[t], NULL, add_once, lock));
    shmem_barrier_all();
    if (me == 0) usleep(10000), shmem_clear_lock(lock);
    for (int t = 0; t < count; t++) pthread_join(threads[t], NULL);
    shmem_barrier_all();
    CHECK(shmem_long_g(&total, 0) == 39 + pes);
}

/* Only the lock's own word shows when a PE has joined the queue, and the PE that has the queue's end is not known. */
static long fingerprint(long *lock) {
    unsigned long sum = 0;
    for (int pe = 0; pe < pes; pe++) sum += shmem_uint32_atomic_fetch((uint32_t *)lock, pe);
    return sum;
}

/* The PEs queue from the last down. */
static void is_fair(long *lock) {
    static long turn, served;
    if (me == 0) CHECK(shmem_test_lock(lock) == 0);
    shmem_barrier_all();
    CHECK(shmem_test_lock(lock) == 1);
    shmem_barrier_all();
    if (me == 0) {
        for (int pe = pes - 1; pe > 0; pe--) {
            long before = fingerprint(lock);
            shmem_long_atomic_set(&turn, 1, pe);
            while (fingerprint(lock) == before) usleep(100);
        }
        usleep(70000); /* The waiters are asleep by now, so this tests waking them too. */
    } else {
        shmem_long_wait_until(&turn, SHMEM_CMP_EQ, 1);
        shmem_set_lock(lock);
        CHECK(shmem_long_atomic_fetch_inc(&served, 0) == pes - 1 - me);
    }
    shmem_clear_lock(lock);
}

int main(void) {
    start_with(SHMEM_THREAD_MULTIPLE);
    long *on_heap = shmem_calloc(2, sizeof *on_heap);
    excludes(&in_statics);
    excludes(on_heap);
    excludes_many_threads(on_heap);
    is_fair(on_heap + 1);
    return finish();
}
