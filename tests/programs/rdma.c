/* What only an RDMA network can show. It runs on two virtual nodes. */
#include "check.h"
#include "stop.h"

enum { KIB = 1 << 10, MIB = 1 << 20, LONGEST = 600 * KIB };
static const size_t LENGTHS[] = {LONGEST, 20 * KIB, 4 * KIB, 512, 64, 8, 1};
static char variable[LONGEST];
static const char CONSTANT[LONGEST] = {7, [LONGEST - 1] = 7};

static long pinned_kib(void) {
    long kib = -1;
    char line[200];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmPin: %ld", &kib);
    fclose(status);
    return kib;
}

/* UCX unpins memory on a thread of its own. */
static void await_pinned_below(long kib) {
    for (int tries = 0; pinned_kib() >= kib; tries++) {
        CHECK(tries < 2000);
        usleep(10000);
    }
}

static void there_and_back(shmem_ctx_t ctx, char *remote, const char *source, char *dest, size_t length) {
    shmem_ctx_putmem(ctx, remote, source, length, next);
    shmem_ctx_quiet(ctx);
    memset(dest, ~source[0], length);
    shmem_ctx_getmem(ctx, dest, remote, length, next);
    CHECK(!memcmp(dest, source, length));
}

/* The first round fetches the keys. */
static void a_stopped_target_holds_up_no_put_and_no_get(void) {
    static int process;
    char stack[LONGEST], *plain = malloc(LONGEST), *block = shmem_malloc(LONGEST), *local = shmem_malloc(LONGEST);
    shmem_ctx_t contexts[2] = {SHMEM_CTX_DEFAULT};
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &contexts[1]) == 0);
    process = getpid();
    shmem_barrier_all();
    for (int round = 0, value = 0; me == 0 && round < 2; round++) {
        if (round == 1) stop(shmem_int_atomic_fetch(&process, 1));
        for (int c = 0; c < 2; c++)
            for (size_t i = 0; i < sizeof LENGTHS / sizeof *LENGTHS; i++) {
                size_t length = LENGTHS[i];
                there_and_back(contexts[c], block, memset(stack, ++value, length), local, length);
                there_and_back(contexts[c], block, CONSTANT, stack, length);
                there_and_back(contexts[c], variable, memset(local, ++value, length), plain, length);
            }
        shmem_iput8(block, plain, 3, 2, 4, 1);
        shmem_quiet();
        shmem_iget8(stack, block, 2, 3, 4, 1);
        CHECK(stack[6] == plain[6]);
        if (round == 1) resume();
    }
    shmem_ctx_destroy(contexts[1]);
    shmem_free(block), shmem_free(local), free(plain);
}

/* Reaches each page of the next PE's block, and checks that the previous PE's words are in this one's. */
static void use_each_page(char *block, size_t length, long value) {
    for (size_t at = 0; at < length; at += 128 * KIB) {
        shmem_long_g((long *)(block + at), next);
        shmem_long_p((long *)(block + at), value, next);
        shmem_quiet();
    }
    shmem_barrier_all();
    for (size_t at = 0; at < length; at += 128 * KIB) CHECK(*(long *)(block + at) == value);
    shmem_barrier_all();
}

static void pinned_memory_follows_the_heap(void) {
    enum { STEPS = 24 };
    char *blocks[STEPS];
    long before = pinned_kib();
    for (int i = 0; i < STEPS; i++) use_each_page(blocks[i] = shmem_malloc(MIB), MIB, i + 1);
    CHECK(pinned_kib() - before > STEPS * KIB / 2 && pinned_kib() - before < 2 * STEPS * KIB);
    for (int i = 0; i < STEPS; i++) shmem_free(blocks[i]);
    await_pinned_below(before + 4 * KIB);

    /* The second block has new pages at the first one's addresses. */
    for (int round = 1; round <= 2; round++) {
        long resident = resident_kib();
        char *large = shmem_malloc(512 * MIB), *after = shmem_malloc(KIB);
        use_each_page(after, KIB, round);
        CHECK(resident_kib() - resident < 8 * KIB);
        use_each_page(large, 8 * MIB, round);
        CHECK(pinned_kib() - before < 20 * KIB);
        shmem_free(large), shmem_free(after);
        await_pinned_below(before + 4 * KIB);
    }
}

int main(int argc, char **argv) {
    start();
    CHECK(pes == 2 && !is_near(next));
    if (argc == 1) {
        a_stopped_target_holds_up_no_put_and_no_get();
        pinned_memory_follows_the_heap();
    } else {
        /* Uses the end of a block of so many MiB, which pins half of it. */
        size_t length = (size_t)atoi(argv[1]) * MIB;
        use_each_page((char *)shmem_malloc(length) + length - MIB, MIB, 1);
    }
    return finish();
}
