/* Every atomic routine: its result alone, and its total under contention. */
#include "check.h"

static shmem_ctx_t ctx;

/* With the next PE's word at `before`, `call` leaves it at `after` and its neighbours alone. */
#define LEAVES(before, after, call) \
    word[-1] = word[1] = 77, *word = before, old = 0; \
    shmem_barrier_all(); \
    call; \
    shmem_ctx_quiet(ctx); \
    shmem_barrier_all(); \
    CHECK(*word == after && word[-1] == 77 && word[1] == 77);
#define RETURNS(before, after, call) LEAVES(before, after, call) CHECK(old == before);

#define BLIND(name, op, before, after, ...) \
    LEAVES(before, after, shmem_##name##_atomic_##op(__VA_ARGS__, next)) \
    LEAVES(before, after, shmem_ctx_##name##_atomic_##op(ctx, __VA_ARGS__, next)) \
    LEAVES(before, after, shmem_atomic_##op(__VA_ARGS__, next))
#define FETCHING(name, op, before, after, ...) \
    RETURNS(before, after, old = shmem_##name##_atomic_##op(__VA_ARGS__, next)) \
    RETURNS(before, after, old = shmem_ctx_##name##_atomic_##op(ctx, __VA_ARGS__, next)) \
    RETURNS(before, after, shmem_##name##_atomic_##op##_nbi(&old, __VA_ARGS__, next)) \
    RETURNS(before, after, shmem_ctx_##name##_atomic_##op##_nbi(ctx, &old, __VA_ARGS__, next)) \
    RETURNS(before, after, old = shmem_atomic_##op(ctx, __VA_ARGS__, next)) \
    RETURNS(before, after, shmem_atomic_##op##_nbi(&old, __VA_ARGS__, next))

#define EXTENDED(name, T) \
    static void extended_##name(T *word) { \
        T old; \
        FETCHING(name, fetch, (T)2.5, (T)2.5, word) \
        BLIND(name, set, 1, (T)-3, word, (T)-3) \
        FETCHING(name, swap, (T)-3, (T)4.5, word, (T)4.5) \
        RETURNS(5, 5, old = shmem_##name##_fetch(word, next)) \
        LEAVES(5, 6, shmem_##name##_set(word, 6, next)) \
        RETURNS(5, 6, old = shmem_##name##_swap(word, 6, next)) \
    }
EXTENDED_AMO_TYPES(EXTENDED)

#define STANDARD(name, T) \
    static void standard_##name(T *word) { \
        T old; \
        FETCHING(name, compare_swap, 5, 9, word, 5, 9) \
        FETCHING(name, compare_swap, 5, 5, word, 6, 9) \
        FETCHING(name, fetch_inc, (T)-1, 0, word) \
        BLIND(name, inc, 5, 6, word) \
        FETCHING(name, fetch_add, 5, 2, word, (T)-3) \
        BLIND(name, add, 5, 12, word, 7) \
        RETURNS(5, 9, old = shmem_##name##_cswap(word, 5, 9, next)) \
        RETURNS(5, 6, old = shmem_##name##_finc(word, next)) \
        LEAVES(5, 6, shmem_##name##_inc(word, next)) \
        RETURNS(5, 8, old = shmem_##name##_fadd(word, 3, next)) \
        LEAVES(5, 8, shmem_##name##_add(word, 3, next)) \
    }
AMO_TYPES(STANDARD)

#define BITWISE(name, T) \
    static void bitwise_##name(T *word) { \
        T old; \
        FETCHING(name, fetch_and, 12, 8, word, 10) BLIND(name, and, 12, 8, word, 10) \
        FETCHING(name, fetch_or, 12, 14, word, 10) BLIND(name, or, 12, 14, word, 10) \
        FETCHING(name, fetch_xor, 12, 6, word, 10) BLIND(name, xor, 12, 6, word, 10) \
    }
BITWISE_AMO_TYPES(BITWISE)

/* Atomics of every kind, and signals, agree on one word. */
static void contention(void) {
    const int rounds = scaled(20000);
    static uint64_t total;
    for (int i = 0; i < rounds; i++) {
        shmem_uint64_atomic_add(&total, 1, 0);
        shmem_uint64_atomic_fetch_inc(&total, 0);
        shmem_signal_add(&total, 1, 0);
        for (uint64_t guess = 0, found; (found = shmem_uint64_atomic_compare_swap(&total, guess, guess + 1, 0)) != guess;)
            guess = found;
    }
    shmem_barrier_all();
    CHECK(shmem_uint64_atomic_fetch(&total, 0) == 4ul * rounds * pes);
}

int main(void) {
    start();
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    void *words = shmem_malloc(3 * 8);
#define RUN_EXTENDED(name, T) extended_##name((T *)words + 1);
#define RUN_STANDARD(name, T) standard_##name((T *)words + 1);
#define RUN_BITWISE(name, T) bitwise_##name((T *)words + 1);
    EXTENDED_AMO_TYPES(RUN_EXTENDED) AMO_TYPES(RUN_STANDARD) BITWISE_AMO_TYPES(RUN_BITWISE)
    contention();
    return finish();
}
