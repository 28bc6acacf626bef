/* Runs every pair of kinds of access, with one way to synchronise between the two.
 *
 * Usage: program WAY cured|early|incomplete. In an `early` run the second access does not wait for the
 * first. In an `incomplete` run it does, but nothing completes the first. PE 0 prints the pairs that
 * race by the standard's rules, as the lines of their two accesses. With no argument it lists the ways. If
 * VERIFY is set, a PE exits with 9 if the first access's write has not arrived before the second access.
 *
 * The including file defines KINDS, a file with a KIND(name, properties, statement) on each line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum property {
    WRITES = 1,
    /* An atomic on a long, and an atomic of another type. */
    ATOMIC = 2, OTHER_ATOMIC = 4,
    /* It may be outstanding when its call returns. */
    PENDING = 8,
    /* The owner of the bytes makes it. */
    OWN = 16,
    /* A load or a store. */
    PLAIN = 32,
    /* A fence orders it. */
    FENCED = 64,
    /* It reads the source of a put. */
    SOURCE = 128,
};

enum variant { CURED, EARLY, INCOMPLETE };

/* Each access is to the first of WORDS words, and some are to more. The pairs take turns on DATA words. Keep the flags
 * near those: the checker may confuse two words that are 4 KiB apart or more, and then misses a race. */
enum { WORDS = 4, OWNER = 1, DATA = 32 * WORDS };

struct kind {
    void (*access)(long *data);
    int properties, line;
};

struct pair {
    const struct kind *first, *second;
    /* The PEs of the two accesses. */
    int from, to;
    long *data;
    /* Grows with each pair. */
    long number;
    enum variant variant;
};

struct way {
    const char *name;
    void (*run)(const struct pair *);
    /* Whether one PE makes both accesses, and whether the way itself completes the first. */
    enum { ACROSS_PES = 0, IN_ONE_PE = 1, COMPLETES = 2 } traits;
    /* The properties that the first access and the second must have. */
    int first_needs, second_needs;
};

/* The two sides get the same lines in two files. */
#define KIND(name, properties, ...) static void JOIN(name, SIDE)(long *data) { __VA_ARGS__; }
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define JOIN_EXPANDED(a, b) a##b
#define SIDE _first
#define FILE_NAME "first"
#include KINDS
#undef SIDE
#undef FILE_NAME
#define SIDE _second
#define FILE_NAME "second"
#include KINDS
#undef KIND
#define KIND(name, properties, ...) {{name##_first, properties, __LINE__}, {name##_second, properties, __LINE__}},
static const struct kind kinds[][2] = {
#include KINDS
};

static void first(const struct pair *pair) { pair->first->access(pair->data); }

/* Whether a word is known to be 0. Every write makes it something else. */
static int is_zero(long *word, int pe);

static void second(const struct pair *pair) {
    if (getenv("VERIFY") && pair->first->properties & WRITES && is_zero(pair->data, pair->to)) exit(9);
    pair->second->access(pair->data);
}

/* The second access, before or after `wait`. */
#define SECOND_AFTER(...) \
    do { \
        if (pair->variant == EARLY) second(pair); \
        __VA_ARGS__; \
        if (pair->variant != EARLY) second(pair); \
    } while (0)

static int is_race(const struct way *way, int a, int b, enum variant variant) {
    const int conflicts = (a | b) & WRITES && !(a & b & (ATOMIC | OTHER_ATOMIC)) && !(a & b & PLAIN && way->traits & IN_ONE_PE);
    return conflicts && (variant == EARLY || (variant == INCOMPLETE && a & PENDING));
}

/* `can_run` says whether this job can make an access, and `meet` completes everything and is a barrier. */
static int run_matrix(int argc, char **argv, const struct way *ways, long *memory, int me, int (*can_run)(int), void (*meet)(void)) {
    const size_t count = sizeof kinds / sizeof *kinds;
    const struct way *way = ways;
    for (; way->name && (argc < 3 || strcmp(way->name, argv[1])); way++)
        if (argc < 3 && me == 0) printf("%s%s\n", way->name, way->traits & COMPLETES ? "" : " incomplete");
    if (!way->name) return argc >= 3;
    struct pair pair = {.variant = !strcmp(argv[2], "early") ? EARLY : !strcmp(argv[2], "incomplete") ? INCOMPLETE : CURED};
    for (size_t i = 0; i < count * count; i++) {
        pair.first = &kinds[i / count][0], pair.second = &kinds[i % count][1];
        const int a = pair.first->properties, b = pair.second->properties;
        const int fits = !(a & b & OWN) == !(way->traits & IN_ONE_PE) && (a & way->first_needs) == way->first_needs && (b & way->second_needs) == way->second_needs;
        if (!fits || !can_run(a) || !can_run(b)) continue;
        pair.from = a & OWN ? OWNER : 0, pair.to = b & OWN ? OWNER : 2;
        pair.data = memory + WORDS * pair.number++ % DATA;
        if (me == OWNER) memset(pair.data, 0, WORDS * sizeof *memory);
        meet();
        way->run(&pair);
        meet();
        if (me == 0 && is_race(way, a, b, pair.variant)) printf("first:%d second:%d\n", pair.first->line, pair.second->line);
    }
    return fflush(stdout) != 0 || pair.number == 0;
}
