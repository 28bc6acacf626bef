/* The heap's queries, nonblocking strided transfers, registered buffers, and reductions of 16-bit floating-point numbers. */
#include "check.h"
#include <shmemx.h>
#include <unistd.h>

static void the_heap_says_how_full_it_is(void) {
    const size_t size = shmemx_heap_size(), before = shmemx_heap_free_space();
    CHECK(before == size && size >= 1 << 20);
    void *block = shmem_malloc(1 << 20);
    const size_t taken = before - shmemx_heap_free_space();
    CHECK(taken >= 1 << 20 && taken < (1 << 20) + 256 && shmemx_heap_size() == size);
    shmem_free(block);
    CHECK(shmemx_heap_free_space() == before);
}

static void strided_transfers_are_complete_after_a_quiet(void) {
    enum { N = 600 };
    static long grid[N][4];
    long column[N], got[N][3] = {{0}}, backwards[N];
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(0, &ctx) == 0);
    for (int i = 0; i < N; i++) column[i] = 1000 * me + i;
    shmemx_long_iput_nbi(&grid[0][0], column, 4, 1, N, next);
    shmemx_ibput_nbi(ctx, &grid[0][2], column, 4, 2, 2, N / 2, next);
    shmem_ctx_quiet(ctx), shmem_barrier_all();
    for (int i = 0; i < N; i++) CHECK(grid[i][0] == 1000 * previous + i && grid[i][1] == 0 && grid[i][3] == (i < N / 2 ? 1000 * previous + 2 * i + 1 : 0));
    shmemx_iget64_nbi(backwards, &grid[N - 1][0], 1, -4, N, next);
    shmemx_ctx_long_ibget_nbi(ctx, &got[0][0], &grid[0][2], 3, 4, 2, N / 2, next);
    shmem_quiet(), shmem_ctx_quiet(ctx);
    for (int i = 0; i < N; i++) CHECK(backwards[N - 1 - i] == column[i] && !got[i][2] && got[i][1] == (i < N / 2 ? column[2 * i + 1] : 0));
    shmem_ctx_destroy(ctx);
}

/* Each PE's buffer starts at another offset of a page. */
static void a_registered_buffer_is_symmetric(void) {
    enum { N = 20000 };
    static long local[N];
    static uint64_t static_signal;
    struct buffer { long data[N], counter, flag; int narrow; uint64_t signal; };
    long *block = calloc(1, sizeof(struct buffer) + 8 * me);
    struct buffer *b = (struct buffer *)(block + me);
    CHECK(!shmem_addr_accessible(b, next) && shmemx_region_register(b, sizeof *b) == 0 && shmem_addr_accessible(&b->signal, next));

    for (int i = 0; i < N; i++) local[i] = N * me + i;
    shmem_long_put_signal(b->data, local, N, &static_signal, 1, SHMEM_SIGNAL_ADD, next);
    shmem_signal_wait_until(&static_signal, SHMEM_CMP_EQ, 1);
    for (int i = 0; i < N; i++) CHECK(b->data[i] == N * previous + i);
    shmem_barrier_all();
    shmem_long_iget(local, b->data, 1, 7, 5, next), shmem_long_get_nbi(local + 5, b->data + N - 1, 1, next), shmem_quiet();
    CHECK(local[4] == N * me + 28 && local[5] == N * me + N - 1);
    shmem_barrier_all();

    /* A flag or a signal in the buffer orders what is in the static data. */
    const long words[] = {-me, -me, -me};
    long got[3];
    shmem_long_put(local + 10, words, 3, next), shmem_fence(), shmem_long_atomic_set(&b->flag, 1, next);
    shmem_long_wait_until(&b->flag, SHMEM_CMP_EQ, 1), shmem_long_get(got, local + 10, 3, me);
    CHECK(got[0] == -previous && got[2] == -previous);
    shmem_long_put_signal(local + 1, local + 4, 1, &b->signal, 5, SHMEM_SIGNAL_SET, next);
    CHECK(shmem_signal_wait_until(&b->signal, SHMEM_CMP_NE, 0) == 5 && local[1] == N * previous + 28);

    for (int i = 0; i < 20; i++) CHECK(shmem_long_atomic_fetch_add(&b->counter, 2, 0) % 2 == 0);
    CHECK(shmem_int_atomic_compare_swap(&b->narrow, 1, 9, next) == 0 && shmem_int_atomic_compare_swap(&b->narrow, 0, -3, next) == 0);
    CHECK(shmem_int_atomic_swap(&b->narrow, 6, next) == -3);
    shmem_barrier_all();
    shmemx_plan_t plan;
    shmem_req_h request;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan) && !shmemx_plan_long_atomic_inc(plan, &b->counter, 0));
    CHECK(!shmemx_plan_long_get(plan, local + 2, b->data + 3, 1, next) && !shmemx_plan_start(plan, 2, &request) && !shmem_req_wait(&request));
    shmemx_plan_destroy(plan), shmem_barrier_all();
    CHECK(shmem_long_atomic_fetch(&b->counter, 0) == 42 * pes && b->narrow == 6 && local[2] == N * me + 3);

    /* Each of these fails on every PE, and changes nothing. */
    long other[2];
    CHECK(shmemx_region_register(me == 0 ? &b->flag : other, 8) && shmemx_region_register(local, 8) && shmemx_region_register(NULL, 8) && shmemx_region_register((void *)4096, 8));
    CHECK((pes == 1 || shmemx_region_register(other, me == 0 ? 8 : 16)) && shmemx_region_unregister(me == 0 ? (void *)other : b));
    CHECK(shmem_int_g(&b->narrow, next) == 6 && shmemx_region_unregister(b) == 0 && !shmem_addr_accessible(b, next));
    /* Finalize ends this one, but not before a plan of PE 0 has used it. */
    CHECK(shmemx_region_register(b, 8) == 0 && shmem_long_g(b->data, next) == N * me);
    shmem_barrier_all();
    if (me == 0) {
        CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan) && !shmemx_plan_wait(plan, &static_signal, 2, 0));
        CHECK(!shmemx_plan_long_atomic_set(plan, b->data, -1, pes - 1) && !shmemx_plan_start(plan, 1, NULL));
    }
    if (me == pes - 1) usleep(20000), shmem_signal_add(&static_signal, 1, 0), shmem_long_wait_until(b->data, SHMEM_CMP_EQ, -1);
}

/* The bits of a whole number that the type holds exactly. */
static uint16_t bits_of(int number, int fraction) {
    const int exponent = 31 - __builtin_clz(number | 1), bias = (1 << (14 - fraction)) - 1;
    return number == 0 ? 0 : ((exponent + bias - 1) << fraction) + (number << fraction >> exponent);
}

#define SHORT_FLOATS(name, fraction) \
    static void name##_is_reduced(void) { \
        enum { N = 5003, LARGE = 2 << fraction }; \
        static shmemx_##name##_t source[N], sum[N], most[N], scan[N], product[1]; \
        shmem_req_h request; \
        for (int i = 0; i < N; i++) source[i].bits = bits_of(i % 5 + me, fraction); \
        /* A NaN loses against a number. LARGE + 3 lies between two values, and goes to the even one. */ \
        if (me == 0) source[0].bits = 0x7fff; \
        source[1].bits = bits_of(me == 0 ? LARGE : me == 1 ? 3 : 0, fraction); \
        source[2].bits = bits_of(me < 2 ? 3 : 1, fraction); \
        shmem_sync_all(); \
        shmemx_sum_reduce(SHMEM_TEAM_WORLD, sum, source, N); \
        shmemx_##name##_max_reduce_nb(SHMEM_TEAM_WORLD, most, source, N, &request); \
        shmemx_##name##_sum_exscan(SHMEM_TEAM_WORLD, scan, source, N); \
        shmemx_##name##_prod_reduce(SHMEM_TEAM_WORLD, product, source + 2, 1); \
        CHECK(shmem_req_wait(&request) == 0); \
        CHECK(pes == 1 || (most[0].bits == bits_of(pes - 1, fraction) && sum[1].bits == bits_of(LARGE + 4, fraction))); \
        CHECK(product[0].bits == bits_of(pes > 1 ? 9 : 3, fraction)); \
        for (int i = 3; i < N; i++) { \
            CHECK(sum[i].bits == bits_of(pes * (i % 5) + pes * (pes - 1) / 2, fraction) && most[i].bits == bits_of(i % 5 + pes - 1, fraction)); \
            CHECK(scan[i].bits == bits_of(me * (i % 5) + me * (me - 1) / 2, fraction)); \
        } \
    }

SHORT_FLOATS(half, 10)
SHORT_FLOATS(bfloat16, 7)

int main(void) {
    start();
    the_heap_says_how_full_it_is();
    strided_transfers_are_complete_after_a_quiet();
    half_is_reduced(), bfloat16_is_reduced();
    a_registered_buffer_is_symmetric();
    return finish();
}
