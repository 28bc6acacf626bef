/* What every conformance program starts from. Each runs on any number of PEs. */
#ifndef CHECK_H
#define CHECK_H

#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int me, pes, next, previous;

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "PE %d of %d: %s:%d: in %s: %s\n", me, pes, __FILE__, __LINE__, __func__, #condition); \
            shmem_global_exit(9); \
        } \
    } while (0)

static inline void start_with(int level) {
    int provided;
    CHECK(shmem_init_thread(level, &provided) == 0 && provided >= level);
    me = shmem_my_pe(), pes = shmem_n_pes();
    next = (me + 1) % pes, previous = (me + pes - 1) % pes;
}

/* Whether a PE is on this one's node. */
static inline int is_near(int pe) { return shmem_team_translate_pe(SHMEM_TEAM_WORLD, pe, SHMEM_TEAM_SHARED) >= 0; }

/* Whether `oshrun --check` would object to a mistake that a test makes on purpose. */
static inline int is_checked(void) { return getenv("FARSIDE_CHECK") != NULL; }

static inline int is_reordered(void) { return getenv("FARSIDE_REORDER") != NULL; }

/* In a job of many nodes a collective call takes milliseconds on a small machine, so tests repeat less there. */
static inline int has_many_nodes(void) { return pes / shmem_team_n_pes(SHMEM_TEAM_SHARED) > 4; }

/* An operation between nodes takes a hundred times as long as one on a node. */
static inline int scaled(int rounds) {
    if (shmem_team_n_pes(SHMEM_TEAM_SHARED) == pes) return rounds;
    return rounds / (has_many_nodes() ? 100 : 6) + 4;
}

static inline void start(void) { start_with(SHMEM_THREAD_SINGLE); }

static inline int finish(void) {
    shmem_finalize();
    if (me == 0) puts("passed");
    return 0;
}

/* The same sequence on every PE. */
static inline unsigned long draw(unsigned long below) {
    static unsigned long state = 1;
    state = state * 6364136223846793005ul + 1442695040888963407ul;
    return (state >> 33) % below;
}

/* Private and shared memory, without the pages of code that come in as it is first run. */
static inline long resident_kib(void) {
    long total = 0, kib;
    char line[200];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "RssAnon: %ld", &kib) == 1 || sscanf(line, "RssShmem: %ld", &kib) == 1) total += kib;
    fclose(status);
    CHECK(total > 0);
    return total;
}

/* The standard's tables of types: X(name, type). */
#define BITWISE_AMO_TYPES(X) \
    X(uint, unsigned int) X(ulong, unsigned long) X(ulonglong, unsigned long long) \
    X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define AMO_TYPES(X) \
    BITWISE_AMO_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define EXTENDED_AMO_TYPES(X) AMO_TYPES(X) X(float, float) X(double, double)
#define RMA_TYPES(X) \
    EXTENDED_AMO_TYPES(X) X(longdouble, long double) X(char, char) X(schar, signed char) X(short, short) \
    X(uchar, unsigned char) X(ushort, unsigned short) X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) \
    X(uint16, uint16_t)

#endif
