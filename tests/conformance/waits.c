/* Every wait and test. */
#include "check.h"

#define SYNC_TYPES(X) AMO_TYPES(X) X(short, short) X(ushort, unsigned short)
static const int COMPARISONS[] = {SHMEM_CMP_EQ, SHMEM_CMP_NE, SHMEM_CMP_GT, SHMEM_CMP_GE, SHMEM_CMP_LT, SHMEM_CMP_LE};

#define TYPED(name, T) \
    static void test_##name(void) { \
        static T words[4]; \
        const T wanted[4] = {1, 9, 3, 9}, minus = (T)-1; \
        const int odd_only[4] = {1, 0, -1, 0}, none[4] = {1, 1, 1, 1}; \
        size_t found[4]; \
        for (int c = 0; c < 6; c++) \
            for (T word = minus; word != 3; word++) { \
                const T one = 1; \
                int holds[] = {word == one, word != one, word > one, word >= one, word < one, word <= one}; \
                words[0] = word; \
                CHECK(shmem_##name##_test(words, COMPARISONS[c], one) == holds[c]); \
                if (holds[c]) shmem_##name##_wait_until(words, COMPARISONS[c], one); \
            } \
        memset(words, 0, sizeof words); \
        shmem_barrier_all(); \
        shmem_##name##_p(&words[2], 3, next); \
        CHECK(shmem_##name##_wait_until_any(words, 4, NULL, SHMEM_CMP_GT, 0) == 2); \
        CHECK(shmem_##name##_wait_until_any_vector(words, 4, NULL, SHMEM_CMP_EQ, wanted) == 2); \
        CHECK(shmem_##name##_wait_until_some(words, 4, found, NULL, SHMEM_CMP_NE, 0) == 1 && found[0] == 2); \
        CHECK(shmem_##name##_test_any(words, 4, odd_only, SHMEM_CMP_GT, 0) == SIZE_MAX); \
        CHECK(shmem_##name##_test_all(words, 4, odd_only, SHMEM_CMP_EQ, 0) == 1); \
        CHECK(shmem_##name##_test_all(words, 4, NULL, SHMEM_CMP_EQ, 0) == 0); \
        shmem_barrier_all(); \
        for (int i = 0; i < 4; i++) shmem_##name##_p(&words[i], (T)(i + 1), next); \
        shmem_##name##_wait_until_all(words, 4, NULL, SHMEM_CMP_GT, 0); \
        CHECK(words[0] == 1 && words[1] == 2 && words[3] == 4); \
        shmem_##name##_wait_until_all_vector(words, 4, odd_only, SHMEM_CMP_LT, wanted); \
        CHECK(shmem_##name##_wait_until_some_vector(words, 4, found, NULL, SHMEM_CMP_EQ, wanted) == 2); \
        CHECK(found[0] + found[1] == 2 && found[0] != 1); \
        CHECK(shmem_##name##_test_some(words, 4, found, odd_only, SHMEM_CMP_GT, 2) == 1 && found[0] == 3); \
        CHECK(shmem_##name##_test_some_vector(words, 4, found, odd_only, SHMEM_CMP_EQ, wanted) == 0); \
        CHECK(shmem_##name##_test_all_vector(words, 4, NULL, SHMEM_CMP_LE, wanted) == 1); \
        CHECK(shmem_##name##_test_any_vector(words, 2, NULL, SHMEM_CMP_EQ, wanted) == 0); \
        CHECK(shmem_test_any(words, 4, NULL, SHMEM_CMP_EQ, 4) == 3); \
        /* An empty set never blocks. */ \
        for (size_t count = 0; count <= 4; count += 4) { \
            T *set = count ? words : NULL; \
            shmem_wait_until_all(set, count, none, SHMEM_CMP_EQ, 50); \
            CHECK(shmem_wait_until_any(set, count, none, SHMEM_CMP_EQ, 50) == SIZE_MAX); \
            CHECK(shmem_wait_until_some_vector(set, count, found, none, SHMEM_CMP_EQ, wanted) == 0); \
            CHECK(shmem_test_all(set, count, none, SHMEM_CMP_EQ, 50) == 1); \
        } \
    }
SYNC_TYPES(TYPED)

/* Calls on two arrays in turn must not starve an index of either. */
static void any_reports_every_index(void) {
    static int words[2][8];
    int seen[2] = {0, 0};
    for (int call = 0; call < 2000; call++)
        seen[call % 2] |= 1 << shmem_int_wait_until_any(words[call % 2], 8, NULL, SHMEM_CMP_EQ, 0);
    CHECK(seen[0] == 255 && seen[1] == 255);
}

static void old_waits(void) {
    static short a;
    static int b;
    static long c, d, e;
    static long long f;
    shmem_short_p(&a, 1, next), shmem_int_p(&b, 1, next), shmem_longlong_p(&f, 1, next);
    shmem_long_p(&c, 1, next), shmem_long_p(&d, 1, next), shmem_long_p(&e, 1, next);
    shmem_short_wait(&a, 0), shmem_int_wait(&b, 0), shmem_long_wait(&c, 0), shmem_longlong_wait(&f, 0);
    shmem_wait(&d, 0), (shmem_wait_until)(&e, SHMEM_CMP_EQ, 1);
    CHECK(a + b + c + d + e + f == 6);
}

int main(void) {
    start();
#define RUN(name, T) test_##name();
    SYNC_TYPES(RUN)
    any_reports_every_index();
    old_waits();
    return finish();
}
