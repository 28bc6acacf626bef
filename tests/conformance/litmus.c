/* One test for each row of the table in docs/memory-model.md, under that row's name. */
#include "check.h"
#include <sched.h>

enum { WORDS = 64 };
/* Reordering makes each round slow, and far more likely to fail. */
#define ROUNDS scaled(is_reordered() ? 150 : 3000)
static uint64_t *flag, *data, *reply, own[WORDS];
/* Grows in step on every PE, so that nothing needs a reset. */
static uint64_t tick;

static void fill(void) {
    tick++;
    for (int i = 0; i < WORDS; i++) own[i] = tick;
}

static void check_fresh(const uint64_t *words) {
    for (int i = WORDS; i-- > 0;) CHECK(words[i] == tick);
}

/* PE 0 runs `send`; PE 1 waits for the flag, checks the data, and lets PE 0 go on. */
#define MESSAGES(send) \
    for (int round = 0; round < ROUNDS; round++) { \
        fill(); \
        if (me == 0) { \
            send; \
            shmem_signal_wait_until(reply, SHMEM_CMP_EQ, tick); \
        } else if (me == 1) { \
            shmem_signal_wait_until(flag, SHMEM_CMP_GE, tick); \
            check_fresh(data); \
            shmem_signal_set(reply, tick, 0); \
        } \
    }

static void signal_brings_payload(void) {
    /* The largest is past the size at which any C library's copy uses streaming stores. */
    const size_t sizes[] = {1, 2, 3, 8, 9, 64, 2047, 2048, 1 << 17, 6 << 20}, most = 6 << 20;
    uint64_t *big = shmem_calloc(most, 8), *source = malloc(me == 0 ? most * 8 : 8);
    for (int s = 0; s < 10; s++)
        for (size_t round = 0, count = sizes[s]; round < (count > 4096 ? 4 : 400); round++) {
            tick++;
            if (me == 0) {
                for (size_t i = 0; i < count; i++) source[i] = tick;
                int op = round & 2 ? SHMEM_SIGNAL_ADD : SHMEM_SIGNAL_SET;
                uint64_t value = round & 2 ? 1 : tick;
                if (round & 1) shmem_uint64_put_signal_nbi(big, source, count, flag, value, op, 1);
                else shmem_uint64_put_signal(big, source, count, flag, value, op, 1);
                shmem_signal_wait_until(reply, SHMEM_CMP_EQ, tick);
                shmem_quiet();
            } else if (me == 1) {
                CHECK(shmem_signal_wait_until(flag, SHMEM_CMP_GE, tick) == tick);
                for (size_t i = count; i-- > 0;) CHECK(big[i] == tick);
                shmem_signal_set(reply, tick, 0);
            }
        }
    free(source);
    shmem_free(big);
}

static void added_signals_bring_every_payload(void) {
    static uint64_t count;
    uint64_t *slots = shmem_calloc(pes * WORDS, 8);
    for (uint64_t round = 1; round <= 300; round++) {
        fill();
        shmem_uint64_put_signal(slots + me * WORDS, own, WORDS, &count, 1, SHMEM_SIGNAL_ADD, 0);
        if (me == 0) shmem_signal_wait_until(&count, SHMEM_CMP_EQ, round * pes);
        for (int pe = 0; me == 0 && pe < pes; pe++) check_fresh(slots + pe * WORDS);
        shmem_sync_all();
    }
    shmem_free(slots);
}

static void fence_before_put_signal(void) {
    MESSAGES(shmem_uint64_put(data, own, WORDS - 1, 1); shmem_fence();
             shmem_uint64_put_signal(data + WORDS - 1, own, 1, flag, tick, SHMEM_SIGNAL_SET, 1))
}

static void fence_before_bare_signal(void) {
    MESSAGES(shmem_uint64_put_nbi(data, own, WORDS, 1); shmem_fence(); shmem_signal_set(flag, tick, 1); shmem_quiet())
}

static void fence_orders_writes(void) {
    MESSAGES(for (int i = 0; i < WORDS; i++) shmem_uint64_p(data + i, 0, 1);
             shmem_fence();
             for (int i = 0; i < WORDS; i++) shmem_uint64_atomic_add(data + i, tick, 1);
             shmem_fence();
             shmem_uint64_atomic_set(flag, tick, 1))
}

static void fence_orders_stores(void) {
    static int are_near;
    are_near = is_near(1);
    shmem_barrier_all();
    if (!shmem_int_g(&are_near, 0)) return;
    MESSAGES(memcpy(shmem_ptr(data, 1), own, sizeof own); shmem_fence(); shmem_signal_set(flag, tick, 1))
}

/* PE 0 writes to PE 2 and tells PE 1, which reads from PE 2. */
static void quiet_reaches_a_third_pe(void) {
    const int third = 2 % pes;
    for (int round = 0; round < ROUNDS; round++) {
        fill();
        if (me == 0) {
            shmem_uint64_put_nbi(data, own, WORDS, third);
            if (round & 1) shmem_quiet();
            else shmem_pe_quiet(&third, 1);
            shmem_signal_set(flag, tick, 1);
            shmem_signal_wait_until(reply, SHMEM_CMP_EQ, tick);
        } else if (me == 1) {
            uint64_t seen[WORDS];
            shmem_signal_wait_until(flag, SHMEM_CMP_GE, tick);
            shmem_uint64_get(seen, data, WORDS, third);
            check_fresh(seen);
            shmem_signal_set(reply, tick, 0);
        }
    }
}

/* Each of two PEs writes, then reads the other's word. x86 lets both miss unless quiet is a fence. */
static void quiet_orders_a_later_read(void) {
    static int saw, either;
    for (int round = 0; round < ROUNDS; round++) {
        tick++;
        shmem_sync_all();
        if (me < 2) {
            shmem_uint64_atomic_set(data + 32 * me, tick, 0);
            shmem_quiet();
            saw = shmem_uint64_atomic_fetch(data + 32 * !me, 0) == tick;
        }
        shmem_int_max_reduce(SHMEM_TEAM_WORLD, &either, &saw, 1);
        CHECK(either);
    }
}

static void local_complete_frees_the_source(void) {
    MESSAGES(shmem_uint64_put_signal_nbi(data, own, WORDS, flag, tick, SHMEM_SIGNAL_SET, 1);
             if (round & 1) shmem_local_complete(); else shmem_ctx_local_complete(SHMEM_CTX_DEFAULT);
             memset(own, 0, sizeof own))
}

static void barrier_completes_puts(void) {
    for (int round = 0; round < ROUNDS / 10; round++) {
        fill();
        shmem_uint64_put_nbi(data, own, WORDS, next);
        shmem_barrier_all();
        check_fresh(data);
        shmem_sync_all();
    }
}

static void sync_publishes_stores(void) {
    for (int round = 0; round < ROUNDS / 10; round++) {
        fill();
        memcpy(data, own, sizeof own);
        shmem_team_sync(SHMEM_TEAM_WORLD);
        shmem_getmem(own, data, sizeof own, next);
        check_fresh(own);
        shmem_sync_all();
    }
}

static void lock_passes_puts_on(void) {
    static long lock;
    static uint64_t counts[WORDS];
    for (int round = 0; round < ROUNDS / 10; round++) {
        shmem_set_lock(&lock);
        shmem_uint64_get(own, counts, WORDS, pes - 1);
        for (int i = 0; i < WORDS; i++) own[i]++;
        shmem_uint64_put_nbi(counts, own, WORDS, pes - 1);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    for (int i = 0; i < WORDS; i++) CHECK(shmem_uint64_g(counts + i, pes - 1) == (uint64_t)(ROUNDS / 10 * pes));
}

static void wait_sees_whole_values(void) {
    static uint64_t word;
    const uint64_t ones = UINT64_MAX, last = 0x5555555555555555;
    if (me == 0) {
        for (int round = 0; round < 200000; round++) {
            shmem_signal_set(&word, ones, 1), shmem_fence();
            shmem_uint64_p(&word, 0, 1), shmem_fence();
            shmem_uint64_put(&word, &ones, 1, 1), shmem_fence();
            shmem_uint64_atomic_set(&word, 0, 1), shmem_fence();
        }
        shmem_signal_set(&word, last, 1);
    }
    /* The wait returns the value that passed, although the word has changed since. */
    for (uint64_t seen = 0; me == 1 && seen != last; sched_yield()) {
        seen = shmem_signal_wait_until(&word, SHMEM_CMP_NE, 0);
        CHECK(seen == ones || seen == last);
    }
}

static void wait_through_a_pointer(void) {
    static long in_statics;
    long *on_heap = shmem_calloc(1, sizeof *on_heap);
    shmem_long_atomic_set(on_heap, me + 1, me), shmem_long_atomic_set(&in_statics, me + 1, me);
    const int pe = is_near(next) ? next : me;
    shmem_long_wait_until(shmem_ptr(on_heap, pe), SHMEM_CMP_EQ, pe + 1);
    shmem_long_wait_until(shmem_ptr(&in_statics, pe), SHMEM_CMP_EQ, pe + 1);
    CHECK(shmem_long_test(shmem_ptr(on_heap, pe), SHMEM_CMP_EQ, pe + 1));
    shmem_free(on_heap);
}

int main(void) {
    void (*const rows[])(void) = {
        signal_brings_payload, added_signals_bring_every_payload, fence_before_put_signal,
        fence_before_bare_signal, fence_orders_writes, fence_orders_stores, quiet_reaches_a_third_pe,
        quiet_orders_a_later_read, local_complete_frees_the_source, barrier_completes_puts,
        sync_publishes_stores, lock_passes_puts_on, wait_sees_whole_values, wait_through_a_pointer,
    };
    start();
    flag = shmem_calloc(16, 8), reply = shmem_calloc(16, 8), data = shmem_calloc(WORDS, 8);
    for (size_t row = 0; pes > 1 && row < sizeof rows / sizeof *rows; row++) {
        rows[row]();
        shmem_barrier_all();
    }
    return finish();
}
