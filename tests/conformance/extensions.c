/* The heap's queries, nonblocking strided transfers, and reductions of 16-bit floating-point numbers. */
#include "check.h"
#include <shmemx.h>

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
    return finish();
}
