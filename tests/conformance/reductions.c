/* Every reduction and scan, against a loop. */
#include "check.h"
#include <complex.h>
#include <shmemx.h>

enum { MOST = 5000 };
static void *dest_bytes, *source_bytes;
static long psync[SHMEM_REDUCE_SYNC_SIZE];
static shmem_team_t team;
static int rank, size;
/* Whether the team is an active set too, and which. */
static int is_set, first, log_stride;
static size_t count;

/* Small enough that every product and sum is exact, and some are negative. */
static int small(int r, size_t i) { return r == (int)(i % size) ? (int)(i % 5) - 2 : (r + i) % 3 ? 1 : -1; }
#define REAL(r, i) small(r, i)
#define COMPLEX(r, i) (small(r, i) * ((r + i) % 2 ? I : 1))

/* `call` gives each element the `op` of the ranks below `end`, both apart and in place. */
#define FOLDS(T, VALUE, op, end, call) \
    for (int in_place = 0; in_place < 2; in_place++) { \
        T *dest = dest_bytes, *source = in_place ? dest_bytes : source_bytes; \
        for (size_t i = 0; i < count; i++) source[i] = (T)VALUE(rank, i); \
        dest[count] = 9; \
        shmem_team_sync(team); \
        call; \
        for (size_t i = 0; i < count; i++) { \
            T a = end > 0 ? (T)VALUE(0, i) : 0; \
            for (int r = 1; r < end; r++) { \
                T b = (T)VALUE(r, i); \
                a = (T)(op); \
            } \
            CHECK(dest[i] == a); \
        } \
        CHECK(dest[count] == 9); \
    }
#define REDUCES(name, T, VALUE, word, op) \
    FOLDS(T, VALUE, op, size, CHECK(!shmem_##name##_##word##_reduce(team, dest, source, count)))
#define TO_ALL(name, T, VALUE, word, op) \
    if (is_set) FOLDS(T, VALUE, op, size, shmem_##name##_##word##_to_all(dest, source, count, first, log_stride, size, dest_bytes, psync))

#define ARITHMETIC(X, name, T, VALUE) X(name, T, VALUE, sum, a + b) X(name, T, VALUE, prod, 1ul * a * b)
#define EXACT(X, name, T, VALUE) X(name, T, VALUE, sum, a + b) X(name, T, VALUE, prod, a * b)
#define ORDERED(X, name, T) X(name, T, REAL, max, a > b ? a : b) X(name, T, REAL, min, a < b ? a : b)
#define BITWISE(X, name, T) X(name, T, REAL, and, a & b) X(name, T, REAL, or, a | b) X(name, T, REAL, xor, a ^ b)
#define SCANS(name, T, VALUE) \
    FOLDS(T, VALUE, a + b, rank + 1, CHECK(!shmem_##name##_sum_inscan(team, dest, source, count))) \
    FOLDS(T, VALUE, a + b, rank, CHECK(!shmem_##name##_sum_exscan(team, dest, source, count)))

#define BITWISE_TYPES(X) \
    BITWISE_AMO_TYPES(X) X(uchar, unsigned char) X(ushort, unsigned short) X(int8, int8_t) X(int16, int16_t) \
    X(uint8, uint8_t) X(uint16, uint16_t) X(size, size_t) OLD_INTEGERS(X)
#define OLD_INTEGERS(X) X(short, short) X(int, int) X(long, long) X(longlong, long long)
#define OTHER_INTEGERS(X) X(char, char) X(schar, signed char) X(ptrdiff, ptrdiff_t)
#define FLOATS(X) X(float, float) X(double, double) X(longdouble, long double)
#define COMPLEXES(X) X(complexf, float _Complex) X(complexd, double _Complex)

#define INTEGER(name, T) ARITHMETIC(REDUCES, name, T, REAL) ORDERED(REDUCES, name, T) SCANS(name, T, REAL)
#define DEFINE_BITWISE(name, T) static void test_##name(void) { INTEGER(name, T) BITWISE(REDUCES, name, T) }
#define DEFINE_OTHER(name, T) static void test_##name(void) { INTEGER(name, T) }
#define DEFINE_OLD(name, T) \
    static void old_##name(void) { EXACT(TO_ALL, name, T, REAL) ORDERED(TO_ALL, name, T) BITWISE(TO_ALL, name, T) }
#define DEFINE_FLOAT(name, T) \
    static void test_##name(void) { \
        EXACT(REDUCES, name, T, REAL) ORDERED(REDUCES, name, T) SCANS(name, T, REAL) \
        EXACT(TO_ALL, name, T, REAL) ORDERED(TO_ALL, name, T) \
    }
#define DEFINE_COMPLEX(name, T) \
    static void test_##name(void) { EXACT(REDUCES, name, T, COMPLEX) SCANS(name, T, COMPLEX) EXACT(TO_ALL, name, T, COMPLEX) }
BITWISE_TYPES(DEFINE_BITWISE) OTHER_INTEGERS(DEFINE_OTHER) OLD_INTEGERS(DEFINE_OLD) FLOATS(DEFINE_FLOAT) COMPLEXES(DEFINE_COMPLEX)

static void other_spellings(void) {
    FOLDS(long, REAL, a + b, size, shmem_sum_reduce(team, dest, source, count))
    FOLDS(float _Complex, COMPLEX, a + b, rank + 1, shmem_sum_inscan(team, dest, source, count))
    FOLDS(long, REAL, a + b, rank, shmemx_long_sum_exscan(team, dest, source, count))
}

/* Sums that round, so that the order of the terms shows. */
static void every_pe_gets_the_same_bits(void) {
    double *dest = dest_bytes, *source = source_bytes;
    for (size_t i = 0; i < count; i++) source[i] = (rank % 2 ? -1e9 : 1e9) / (3 + rank + i);
    shmem_team_sync(team);
    shmem_double_sum_reduce(team, dest, source, count);
    shmem_team_sync(team);
    shmem_double_get(source, dest, count, shmem_team_translate_pe(team, 0, SHMEM_TEAM_WORLD));
    CHECK(!memcmp(dest, source, count * sizeof *dest));
    shmem_team_sync(team);
}

static void run_on(shmem_team_t chosen) {
    team = chosen, rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team);
    const size_t counts[] = {1, 2, 14, 15, 29, 67, 520, MOST};
    for (int c = 0; c < 8; c += has_many_nodes() ? 5 : 1) {
        count = counts[c];
        test_double(), test_int8(), test_complexd(), test_longdouble(), other_spellings(), every_pe_gets_the_same_bits();
#define RUN(name, T) test_##name();
#define RUN_OLD(name, T) old_##name();
        const int takes_every_type = has_many_nodes() ? count == 67 && team == SHMEM_TEAM_WORLD : count == 1 || count == 67;
        if (takes_every_type) { BITWISE_TYPES(RUN) OTHER_INTEGERS(RUN) FLOATS(RUN) COMPLEXES(RUN) OLD_INTEGERS(RUN_OLD) }
    }
    shmem_barrier_all();
}

int main(void) {
    start();
    dest_bytes = shmem_malloc(16 * (MOST + 1)), source_bytes = shmem_malloc(16 * MOST);
    shmem_team_t backwards, pair, half;
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards));
    CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, NULL, 0, &pair, NULL, 0, &half));
    run_on(backwards);
    is_set = 1;
    run_on(SHMEM_TEAM_WORLD);
    first = me % 2, log_stride = 1;
    run_on(half);
    return finish();
}
