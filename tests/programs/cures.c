/* Races on three PEs. The first argument names one, and the second what to call after its first access:
 * nothing, fence or quiet. */
#include "check.h"

enum { N = 8 };
static long data[N], other[N], flag;
static uint64_t signal;
static shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
static const char *choice;

static void cure(void) {
    if (!strcmp(choice, "fence")) shmem_ctx_fence(ctx);
    if (!strcmp(choice, "quiet")) shmem_ctx_quiet(ctx);
}

static void put(int pe) { shmem_ctx_long_put(ctx, data, (const long[N]){1}, N, pe), cure(); }
static void get(int pe) { shmem_long_get((long[N]){0}, data, N, pe); }
static void tell(int pe) { shmem_signal_set(&signal, 1, pe); }
static void await(void) { shmem_signal_wait_until(&signal, SHMEM_CMP_EQ, 1); }

/* PE 0 puts to `target` and tells `reader`, which reads the data. */
static void pass(int target, int reader) {
    if (me == 0) put(target), tell(reader);
    if (me == reader) await(), get(target);
}

static void signal_to_the_target(void) { pass(1, 1); }
static void signal_to_itself(void) { pass(0, 0); }
static void own_memory_read_by_a_peer(void) { pass(0, 1); }

static void put_then_atomic(void) {
    if (me == 0) put(1), shmem_long_atomic_fetch(data, 1);
}

static void told_by_a_third_pe(void) {
    if (me == 0) put(1), tell(2);
    if (me == 2) await(), tell(1);
    if (me == 1) await(), get(1);
}

static void told_on_another_context(void) {
    CHECK(!shmem_ctx_create(0, &ctx));
    pass(1, 1);
}

static void flag_at_the_origin(void) {
    if (me == 0) put(1), shmem_long_atomic_set(&flag, 1, 0);
    while (me == 1 && !shmem_long_atomic_fetch(&flag, 0)) {}
    if (me == 1) get(1);
}

static void told_by_a_sync(void) {
    if (me == 0) put(1);
    shmem_sync_all();
    if (me == 1) get(1);
}

static void told_by_a_sync_after_shmem_ptr(void) {
    CHECK(shmem_ptr(&flag, 1));
    told_by_a_sync();
}

static void third_pe_after_shmem_ptr(void) {
    CHECK(shmem_ptr(&flag, 2));
    pass(2, 1);
}

static void own_memory_filled_by_a_get(void) {
    if (me == 0) put(0), shmem_long_get(data, other, N, 1);
}

static void own_memory_filled_by_a_collective(void) {
    if (me == 0) put(0);
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, data, other, N);
}

static void two_gets_into_one_buffer(void) {
    if (me == 0) shmem_long_get_nbi(data, other, N, 1), cure(), shmem_long_get_nbi(data, other, N, 2);
}

static void get_then_signal(void) {
    if (me == 0) shmem_long_get_nbi(other, data, N, 1), cure(), tell(1);
    if (me == 1) await(), shmem_long_p(data, 1, 1);
}

#define RACES(X) \
    X(signal_to_the_target) X(signal_to_itself) X(own_memory_read_by_a_peer) X(put_then_atomic) \
    X(told_by_a_third_pe) X(told_on_another_context) X(flag_at_the_origin) X(told_by_a_sync) \
    X(told_by_a_sync_after_shmem_ptr) X(third_pe_after_shmem_ptr) X(own_memory_filled_by_a_get) \
    X(own_memory_filled_by_a_collective) X(two_gets_into_one_buffer) X(get_then_signal)

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    choice = argv[2];
    start();
#define RUN(name) if (!strcmp(argv[1], #name)) return name(), finish();
    RACES(RUN)
    return 2;
}
