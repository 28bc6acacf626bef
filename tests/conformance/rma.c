/* Every put and get, on the heap and on static data, with and without a context. */
#include "check.h"
#include <shmemx.h>

enum { N = 12 };
static shmem_ctx_t ctx;
/* `ctx` numbers the PEs backwards. */
#define FLIP(pe) (pes - 1 - (pe))
static uint64_t arrivals, expected_arrivals;
static long double in_bss[N];
static void *on_heap;

/* Element i of PE pe, in a range that every type holds. */
#define VALUE(pe, i) (((pe) * 13 + (i)) % 100 + 1)

/* After `call`, element i of `array` is element `from` of `owner`, where `from` is not negative. */
#define GIVES(T, array, owner, call, from) \
    for (int i = 0; i < N; i++) shared[i] = local[i] = (T)VALUE(me, i), array[i] = 0; \
    shmem_barrier_all(); \
    call; \
    shmem_ctx_quiet(ctx); \
    shmem_barrier_all(); \
    for (int i = 0; i < N; i++) CHECK(array[i] == (T)((from) < 0 ? 0 : VALUE(owner, from)));
#define PUTS(T, call, from) GIVES(T, shared, previous, call, from)
#define GETS(T, call, from) GIVES(T, local, next, call, from)
#define BOTH(WHAT, T, routine, from, ...) \
    WHAT(T, shmem_##routine(__VA_ARGS__, next), from) \
    WHAT(T, shmem_ctx_##routine(ctx, __VA_ARGS__, FLIP(next)), from)

#define CONTIGUOUS(T, put, get) \
    BOTH(PUTS, T, put, i < 7 ? i : -1, shared, local, 7) \
    BOTH(PUTS, T, put##_nbi, i < 7 ? i : -1, shared, local, 7) \
    BOTH(GETS, T, get, i < 7 ? i : -1, local, shared, 7) \
    BOTH(GETS, T, get##_nbi, i < 7 ? i : -1, local, shared, 7) \
    BOTH(PUTS, T, put##_signal, i < 1 ? i : -1, shared, local, 1, &arrivals, 1, SHMEM_SIGNAL_ADD) \
    BOTH(PUTS, T, put##_signal_nbi, i < 9 ? i : -1, shared, local, 9, &arrivals, 1, SHMEM_SIGNAL_ADD) \
    CHECK(shmem_signal_fetch(&arrivals) == (expected_arrivals += 4));

#define IN_BLOCKS (i % 4 < 2 ? i / 4 * 3 + i % 4 : -1)
#define STRIDED(T, iput, iget, ibput, ibget) \
    BOTH(PUTS, T, iput, i % 3 ? -1 : i / 3 * 2, shared, local, 3, 2, 4) \
    BOTH(GETS, T, iget, i % 3 ? -1 : i / 3 * 2, local, shared, 3, 2, 4) \
    BOTH(PUTS, T, ibput, IN_BLOCKS, shared, local, 4, 3, 2, 3) \
    BOTH(GETS, T, ibget, IN_BLOCKS, local, shared, 4, 3, 2, 3) \
    PUTS(T, shmemx_##ibput(shared, local, 4, 3, 2, 3, next), IN_BLOCKS) \
    GETS(T, shmemx_ctx_##ibget(ctx, local, shared, 4, 3, 2, 3, FLIP(next)), IN_BLOCKS)

#define TYPED(name, T) \
    static void test_##name(T *shared) { \
        T local[N]; \
        CONTIGUOUS(T, name##_put, name##_get) \
        STRIDED(T, name##_iput, name##_iget, name##_ibput, name##_ibget) \
        BOTH(PUTS, T, name##_p, i == 5 ? 2 : -1, shared + 5, local[2]) \
        GETS(T, local[1] = shmem_##name##_g(shared + 4, next), i == 1 ? 4 : -1) \
        GETS(T, local[1] = shmem_ctx_##name##_g(ctx, shared + 4, FLIP(next)), i == 1 ? 4 : -1) \
        PUTS(T, shmem_put(shared, local, 3, next), i < 3 ? i : -1) \
        PUTS(T, shmem_p(ctx, shared, local[0], FLIP(next)), i < 1 ? i : -1) \
        GETS(T, local[0] = shmem_g((const T *)shared, next), i < 1 ? i : -1) \
    }
RMA_TYPES(TYPED)

__extension__ typedef unsigned __int128 uint128_t;
#define SIZES(X) X(8, uint8_t) X(16, uint16_t) X(32, uint32_t) X(64, uint64_t) X(128, uint128_t)
#define SIZED(bits, T) \
    static void test_##bits(T *shared) { \
        T local[N]; \
        CONTIGUOUS(T, put##bits, get##bits) \
        STRIDED(T, iput##bits, iget##bits, ibput##bits, ibget##bits) \
    }
SIZES(SIZED)

static void test_mem(char *shared) {
    char local[N];
    CONTIGUOUS(char, putmem, getmem)
    /* Strides that the standard forbids, and that old programs use. */
    PUTS(char, shmem_char_iput(shared + N - 1, local, -1, 1, N, next), N - 1 - i)
    GETS(char, shmem_char_iget(local, shared + 3, 1, 0, N, next), 3)
}

/* Lengths and offsets around every threshold of the copy. */
static void test_lengths(void) {
    enum { MOST = 40000 };
    unsigned char *shared = shmem_malloc(MOST + 64), *local = malloc(MOST + 64);
    for (int round = 0; round < 150; round++) {
        size_t len = round < 130 ? (size_t)round : draw(MOST), to = draw(32), from = draw(32);
        for (size_t i = 0; i < len + 64; i++) shared[i] = 0, local[i] = VALUE(me, i);
        shmem_barrier_all();
        shmem_putmem(shared + to, local + from, len, next);
        shmem_barrier_all();
        for (size_t i = 0; i < len + 64; i++) CHECK(shared[i] == (i - to < len ? VALUE(previous, i - to + from) : 0));
    }
    free(local);
    shmem_free(shared);
}

static void test_nothing_to_move(void) {
    shmem_putmem(NULL, NULL, 0, next);
    shmem_long_get(NULL, NULL, 0, next);
    shmem_int_iput(NULL, NULL, 1, 1, 0, next);
    shmem_int_ibget(NULL, NULL, 1, 1, 0, 5, next);
    shmem_barrier_all();
    shmem_putmem_signal(NULL, NULL, 0, &arrivals, 0, SHMEM_SIGNAL_SET, next);
    shmem_signal_wait_until(&arrivals, SHMEM_CMP_EQ, 0);
}

static void test_packed_fields(void) {
    char *bytes = on_heap;
    long *field = (long *)(uintptr_t)(bytes + 3);
    shmem_barrier_all();
    shmem_long_p(field, 0x0102030405060708, next);
    shmem_barrier_all();
    CHECK(shmem_long_g(field, previous) == 0x0102030405060708);
}

int main(void) {
    start();
    shmem_team_t backwards;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards) == 0);
    CHECK(shmem_team_create_ctx(backwards, 0, &ctx) == 0);
    on_heap = shmem_malloc(sizeof in_bss);
#define RUN(name, T) test_##name(on_heap), test_##name((void *)in_bss);
    RMA_TYPES(RUN) SIZES(RUN) RUN(mem, char)
    test_lengths();
    test_nothing_to_move();
    test_packed_fields();
    return finish();
}
