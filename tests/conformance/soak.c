/* Random programs, checked against a model: soak [SEED [ROUNDS]].
 *
 * Every PE can work out what any thread of any PE does in a round. Each thread writes only its own part of its
 * targets, and its updates of shared words commute, so a round has one right outcome. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>

enum { MOST = 16, THREADS = 2, WORDS = 6000, STEPS = 24, COUNTERS = 4 };

/* One PE's memory. Odd rounds use the static one, and even rounds the heap's. */
typedef struct {
    long lanes[MOST][THREADS][WORDS], mail[MOST][THREADS][WORDS], counters[COUNTERS], guarded;
    uint64_t arrived;
} memory;

static memory in_statics, *real, *models[2], *model;
static long lock, *dest, *source;
static unsigned long seed, round_number;

typedef struct {
    int origin, thread;
    uint64_t state;
} actor;

static actor actor_of(int origin, int thread) {
    return (actor){origin, thread, ((seed * 1000003 + round_number) * 1009 + origin) * 17 + thread};
}

static long pick(actor *a, long below) {
    uint64_t z = a->state = a->state * 6364136223846793005u + 1442695040888963407u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    return (z ^ z >> 31) % below;
}

static size_t pick_length(actor *a, size_t most) { return 1 + pick(a, pick(a, 4) ? 9 : most); }

static void put_by_plan(long *to, const long *from, size_t n, int pe) {
    shmemx_plan_t plan;
    shmem_req_h request;
    CHECK(!shmemx_plan_create(SHMEM_TEAM_WORLD, &plan) && !shmemx_plan_long_put(plan, to, from, n, pe));
    CHECK(!shmemx_plan_start(plan, 1, &request) && !shmem_req_wait(&request));
    shmemx_plan_destroy(plan);
}

/* Does an actor's round on the model, and if it has a context, for real too. */
static void act(actor a, shmem_ctx_t ctx) {
    const int is_real = ctx != SHMEM_CTX_INVALID, reader = pick(&a, pes);
    long words[WORDS], adds[MOST][COUNTERS] = {{0}};
    for (int step = 0; step < STEPS; step++) {
        const int pe = pick(&a, pes), kind = pick(&a, 10), counter = pick(&a, COUNTERS), stride = kind == 3 ? 2 : 1;
        const size_t n = kind == 2 ? 1 : pick_length(&a, WORDS / 2), at = pick(&a, WORDS - n * stride + 1);
        long *there = &real->lanes[a.origin][a.thread][at], *known = &model[pe].lanes[a.origin][a.thread][at];
        const long value = pick(&a, 1 << 30);
        for (size_t i = 0; i < n && kind < 5; i++) known[i * stride] = words[i] = value + i;
        if (kind == 7 || kind == 8) adds[pe][counter] += value;
        if (kind == 9) __atomic_fetch_add(&model[0].guarded, 1, __ATOMIC_RELAXED);
        if (!is_real) continue;
        switch (kind) {
        case 0: shmem_ctx_long_put(ctx, there, words, n, pe); break;
        case 1: shmem_ctx_long_put_nbi(ctx, there, words, n, pe), shmem_ctx_local_complete(ctx); break;
        case 2: shmem_ctx_long_p(ctx, there, value, pe); break;
        case 3: shmem_ctx_long_iput(ctx, there, words, 2, 1, n, pe); break;
        case 4: shmem_ctx_quiet(ctx), put_by_plan(there, words, n, pe); break;
        case 5: shmem_ctx_quiet(ctx), shmem_ctx_long_get(ctx, words, there, n, pe); break;
        case 6: shmem_ctx_pe_quiet(ctx, &pe, 1), shmem_ctx_long_get_nbi(ctx, words, there, n, pe), shmem_ctx_quiet(ctx); break;
        case 7: shmem_ctx_long_atomic_add(ctx, &real->counters[counter], value, pe); break;
        case 8: CHECK(shmem_ctx_long_atomic_fetch_add(ctx, &real->counters[counter], value, pe) >= 0); break;
        default: shmem_set_lock(&lock), shmem_long_p(&real->guarded, shmem_long_g(&real->guarded, 0) + 1, 0), shmem_clear_lock(&lock);
        }
        CHECK((kind != 5 && kind != 6) || !memcmp(words, known, n * sizeof(long)));
        if (kind < 4) shmem_ctx_fence(ctx);
    }
    for (int i = 0; i < pes * COUNTERS; i++)
        __atomic_fetch_add(&model[i / COUNTERS].counters[i % COUNTERS], adds[i / COUNTERS][i % COUNTERS], __ATOMIC_RELAXED);

    /* The actor ends with a put-with-signal, whose arrival only the signal announces. */
    const size_t n = pick_length(&a, WORDS);
    long *letter = model[reader].mail[a.origin][a.thread];
    for (size_t i = 0; i < n; i++) letter[i] = pick(&a, 1000);
    __atomic_fetch_add(&model[reader].arrived, 1, __ATOMIC_RELAXED);
    if (is_real) shmem_ctx_long_put_signal(ctx, real->mail[a.origin][a.thread], letter, n, &real->arrived, 1, SHMEM_SIGNAL_ADD, reader);
}

static void *run_thread(void *thread) {
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    if (round_number % 3) CHECK(!shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx));
    act(actor_of(me, (intptr_t)thread), ctx);
    if (round_number % 3) shmem_ctx_destroy(ctx);
    return NULL;
}

static long brought(int rank, size_t i) { return round_number * 7 + rank * 100003 + i; }

/* A collective of a random kind, form and length, on a random team. */
static void meet(actor *a) {
    const int first = pick(a, pes), stride = 1 + pick(a, 2), size = 1 + pick(a, (pes - 1 - first) / stride + 1);
    const int kind = pick(a, 5), form = pick(a, 3), root = pick(a, size);
    const size_t n = pick_length(a, WORDS);
    shmem_team_t team;
    shmemx_plan_t plan = SHMEMX_PLAN_INVALID;
    shmem_req_h request;
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, first, stride, size, NULL, 0, &team));
    if (team == SHMEM_TEAM_INVALID) return;
    const int rank = shmem_team_my_pe(team);
    for (size_t i = 0; i < n * size; i++) source[i] = brought(rank, i);
    if (form == 0) shmem_team_sync(team);
    if (form == 2) CHECK(!shmemx_plan_create(team, &plan));
#define CALL(prefix, name, ...) \
    CHECK(!(form == 0 ? shmem_long_##name(team, dest, source, __VA_ARGS__) \
            : form == 1 ? prefix##_long_##name##_nb(team, dest, source, __VA_ARGS__, &request) \
                        : shmemx_plan_long_##name(plan, dest, source, __VA_ARGS__) || shmemx_plan_start(plan, 1, &request)))
    if (kind == 0) CALL(shmem, broadcast, n, root);
    if (kind == 1) CALL(shmemx, sum_reduce, n);
    if (kind == 2) CALL(shmemx, sum_inscan, n);
    if (kind == 3) CALL(shmemx, fcollect, n);
    if (kind == 4) CALL(shmem, alltoall, n);
    CHECK(form == 0 || !shmem_req_wait(&request));
    for (size_t i = 0; i < (kind < 3 ? n : n * size); i++) {
        long sum = 0;
        for (int other = 0; other < (kind == 1 ? size : rank + 1); other++) sum += brought(other, i);
        CHECK(dest[i] == (kind == 0 ? brought(root, i) : kind < 3 ? sum : brought(i / n, i % n + (kind == 4 ? rank * n : 0))));
    }
    shmemx_plan_destroy(plan), shmem_team_destroy(team);
}

int main(int argc, char **argv) {
    start_with(SHMEM_THREAD_MULTIPLE);
    CHECK(pes <= MOST);
    seed = argc > 1 ? strtoul(argv[1], NULL, 10) : 1;
    const unsigned long rounds = argc > 2 ? strtoul(argv[2], NULL, 10) : (unsigned long)scaled(20);
    memory *in_heap = shmem_calloc(1, sizeof(memory));
    dest = shmem_malloc(2 * MOST * WORDS * sizeof(long)), source = dest + MOST * WORDS;
    for (int i = 0; i < 2; i++) models[i] = calloc(pes, sizeof(memory));
    for (round_number = 0; round_number < rounds; round_number++) {
        pthread_t threads[THREADS];
        actor all = actor_of(MOST, 0);
        real = round_number % 2 ? &in_statics : in_heap, model = models[round_number % 2];
        for (intptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run_thread, (void *)i);
        meet(&all);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
        for (int i = 0; i < pes * THREADS; i++)
            if (i / THREADS != me) act(actor_of(i / THREADS, i % THREADS), SHMEM_CTX_INVALID);
        shmem_signal_wait_until(&real->arrived, SHMEM_CMP_EQ, model[me].arrived);
        CHECK(!memcmp(real->mail, model[me].mail, pes * sizeof real->mail[0]));
        shmem_barrier_all();
        CHECK(!memcmp(real, &model[me], sizeof(memory)));
    }
    return finish();
}
