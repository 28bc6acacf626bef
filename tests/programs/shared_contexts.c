/* Every kind of barrier completes the contexts that are not private. The argument picks one kind. */
#include "check.h"
#include <pthread.h>
#include <shmemx.h>

enum { CONTEXTS = 70, WORDS = 64, ROUNDS = 30, LARGE = 20000 };
static long words[WORDS], counters[WORDS], fetched[WORDS], psync[SHMEM_SYNC_SIZE], large[LARGE], own[LARGE];
static shmem_ctx_t contexts[CONTEXTS];
static long round_number;

static void all(void) { shmem_barrier_all(); }
static void active_set(void) { shmem_barrier(0, 0, pes, psync); }
static void nonblocking(void) { CHECK(!shmemx_barrier_all_nb(NULL) && !shmemx_team_complete(SHMEM_TEAM_WORLD)); }
static void allocation(void) { CHECK(shmem_malloc(8)); }

static void release(void) {
    static void *block;
    if (block) shmem_free(block), block = NULL;
    else block = shmem_malloc(8);
}

static void inner_finalize(void) { shmem_finalize(); }

static void *put_words(void *ctx) {
    for (int i = 0; i < WORDS; i++) shmem_ctx_long_p(ctx, words + i, round_number, next);
    return NULL;
}

static void check(void (*barrier)(void)) {
    for (int round = 0; round < ROUNDS; round++) {
        /* There are more contexts than network streams, and most are idle in any round. */
        shmem_ctx_t ctx = contexts[draw(CONTEXTS)], other = contexts[draw(CONTEXTS)], batched = contexts[round % 2];
        pthread_t thread;
        if (barrier == inner_finalize) shmem_init();
        round_number++;
        own[LARGE - 1] = round_number;
        shmem_ctx_long_put_nbi(other, large, own, LARGE, next);
        if (round % 3) put_words(ctx);
        else CHECK(!pthread_create(&thread, NULL, put_words, ctx) && !pthread_join(thread, NULL));
        shmem_ctx_session_start(batched, SHMEM_CTX_SESSION_BATCH, NULL, 0);
        for (int i = 0; i < WORDS; i++) shmem_ctx_long_atomic_inc(batched, counters + i, next);
        barrier();
        CHECK(counters[WORDS - 1] == round_number && words[WORDS - 1] == round_number);
        CHECK(large[LARGE - 1] == round_number);

        if (barrier == inner_finalize) shmem_init();
        for (int i = 0; i < WORDS; i++) shmem_ctx_long_get_nbi(ctx, fetched + i, words + i, 1, next);
        barrier();
        CHECK(fetched[WORDS - 1] == round_number);
    }
}

int main(int argc, char **argv) {
    start_with(SHMEM_THREAD_MULTIPLE);
    for (int i = 0; i < CONTEXTS; i++) CHECK(!shmem_ctx_create(i % 2 ? SHMEM_CTX_SERIALIZED : 0, contexts + i));
#define RUN(barrier) if (argc < 2 || !strcmp(argv[1], #barrier)) check(barrier);
    RUN(all) RUN(active_set) RUN(nonblocking) RUN(allocation) RUN(release) RUN(inner_finalize)
    /* A barrier must forget a context that is destroyed while it has work. */
    put_words(contexts[0]);
    shmem_ctx_destroy(contexts[0]);
    shmem_barrier_all();
    return finish();
}
