/* The device API and triggers. Each litmus test is a row of docs/memory-model.md. */
#include "check.cuh"

/* A block's second warp is short, and a long transfer goes round the ring. */
constexpr int BLOCKS = 2, THREADS = 40, WORDS = 300, LONG = 60000, ROUNDS = 5;
/* ThreadSanitizer sees no order that comes from a fence, or from the agent. */
#ifdef __SANITIZE_THREAD__
constexpr bool IS_SANITIZED = true;
#else
constexpr bool IS_SANITIZED = false;
#endif
static shmemx_device gpu;
static long statics[2 * LONG];
static uint64_t static_signals[4];

/* What a kernel works on. It leaves the line of a failed check in `failure`. */
struct Test {
    shmemx_device gpu;
    long *data, *local, *failure;
    uint64_t *signals;
    int next, previous;
    __device__ long word(int round, int pe, int i) const { return round * 100000000l + pe * 1000000 + i; }
};

#define EXPECT(condition) ((condition) ? (void)0 : t.gpu.atomic_set(t.failure, __LINE__, t.gpu.my_pe()))

/* Tells the previous PE that this one is through with a round, and waits for the same from the next. */
__device__ void end_round(const Test &t, int round) {
    t.gpu.quiet_block();
    if (threadIdx.x == 0) t.gpu.signal(&t.signals[1], round, SHMEM_SIGNAL_SET, t.previous, shmemx_scope::job);
    t.gpu.wait_until_block(&t.signals[1], SHMEM_CMP_GE, round);
}

/* One warp sends, and the other receives. */
__global__ void device_signal_brings_payload(Test t, int sig_op) {
    for (int round = 1; round <= ROUNDS; round++) {
        const uint64_t value = sig_op == SHMEM_SIGNAL_SET ? round : 1;
        if (threadIdx.x < 32) {
            for (int i = threadIdx.x; i < WORDS; i += 32) t.local[i] = t.word(round, t.gpu.my_pe(), i);
            t.gpu.put_signal_warp(t.data, t.local, WORDS, t.signals, value, sig_op, t.next);
        } else {
            t.gpu.wait_until_warp(t.signals, SHMEM_CMP_EQ, round);
            t.gpu.get_warp(t.local + WORDS, t.data, WORDS, t.gpu.my_pe());
            for (int i = threadIdx.x - 32; i < WORDS; i += THREADS - 32) EXPECT(t.local[WORDS + i] == t.word(round, t.previous, i));
        }
        end_round(t, round);
    }
}

__global__ void long_transfers(Test t) {
    for (int i = threadIdx.x; i < LONG; i += THREADS) t.local[i] = t.word(1, t.gpu.my_pe(), i);
    t.gpu.put_signal_block(t.data, t.local, LONG, t.signals, 1, SHMEM_SIGNAL_ADD, t.next);
    t.gpu.wait_until_block(t.signals, SHMEM_CMP_NE, 0);
    t.gpu.quiet_block();
    t.gpu.get_block(t.local + LONG, t.data, LONG, t.next);
    for (int i = threadIdx.x; i < LONG; i += THREADS) EXPECT(t.local[LONG + i] == t.local[i]);
    EXPECT(t.gpu.g(&t.data[threadIdx.x], t.gpu.my_pe()) == t.word(1, t.previous, threadIdx.x));
    t.gpu.p((char *)&t.data[LONG] + threadIdx.x, 7, t.next), t.gpu.quiet();
    EXPECT(t.gpu.g((char *)&t.data[LONG] + threadIdx.x, t.next) == 7);
}

/* Thread 0 writes, and a reader within the scope checks. With `has_fence`, the signal is a bare one. */
__global__ void scope_orders_writes(Test t, shmemx_scope scope, bool has_fence) {
    const int me = t.gpu.my_pe(), to = scope >= shmemx_scope::node ? t.next : me, from = scope >= shmemx_scope::node ? t.previous : me;
    const unsigned thread = blockIdx.x * THREADS + threadIdx.x, reader = scope == shmemx_scope::block ? THREADS - 1 : THREADS;
    for (int round = 1; round <= ROUNDS; round++) {
        long words[3] = {t.word(round, me, 0), 0, t.word(round, me, 2)};
        if (thread == 0) {
            t.gpu.put(t.data, words, 3, to);
            if (has_fence) t.gpu.fence(scope), t.gpu.signal_op(t.signals, round, SHMEM_SIGNAL_SET, to);
            else t.gpu.signal(t.signals, round, SHMEM_SIGNAL_SET, to, scope);
            t.gpu.signal_wait_until(&t.signals[1], SHMEM_CMP_EQ, round, scope);
        } else if (thread == reader) {
            t.gpu.signal_wait_until(t.signals, SHMEM_CMP_EQ, round, scope);
            t.gpu.get(words, t.data, 3, me);
            EXPECT(words[0] == t.word(round, from, 0) && words[2] == t.word(round, from, 2));
            t.gpu.signal(&t.signals[1], round, SHMEM_SIGNAL_SET, from, scope);
        }
    }
}

/* PE 0 puts to PE 2 and signals PE 1, which reads from PE 2. */
__global__ void device_quiet_reaches_a_third_pe(Test t) {
    if (t.gpu.my_pe() == 0) t.gpu.p(t.data, 42, 2), t.gpu.quiet(), t.gpu.signal_op(t.signals, 1, SHMEM_SIGNAL_SET, 1);
    if (t.gpu.my_pe() == 1) t.gpu.signal_wait_until(t.signals, SHMEM_CMP_EQ, 1), EXPECT(t.gpu.g(t.data, 2) == 42);
}

__global__ void atomics(Test t) {
    const long bit = 1l << threadIdx.x;
    t.gpu.atomic_add(t.data, 1, 0);
    EXPECT(t.gpu.atomic_fetch_add(t.data, 2, 0) >= 0);
    t.gpu.atomic_or(&t.data[1], bit, 0), t.gpu.atomic_xor(&t.data[2], bit, t.next);
    t.gpu.atomic_add(&t.data[3], t.gpu.atomic_swap(&t.data[4], 1, 0) == 0, 0);
    if (threadIdx.x == 0)
        for (int old = -1, seen = 0; old != seen;) old = seen, seen = t.gpu.atomic_compare_swap((int *)&t.data[5], old, old + 1, 0);
}

__global__ void trigger_brings_writes(Test t, shmemx_trigger trigger, int form) {
    const int thread = blockIdx.x * THREADS + threadIdx.x;
    for (int round = 1; round <= ROUNDS; round++) {
        t.data[WORDS + thread] = t.word(round, t.gpu.my_pe(), thread);
        form == 0 ? trigger.arrive() : form == 1 ? trigger.arrive_warp() : trigger.arrive_block();
        /* The plan signals this PE once it has read, and its sync keeps the previous PE from getting a round ahead. */
        t.gpu.wait_until_block(t.signals, SHMEM_CMP_GE, 2 * round);
        EXPECT(t.data[thread] == t.word(round, t.previous, thread));
    }
}

template <class... Parameters, class... Arguments>
static void run(Test t, int blocks, int threads, void (*kernel)(Test, Parameters...), Arguments... arguments) {
    const std::vector<long> nothing(8);
    MUST(cudaMemcpy(t.data, nothing.data(), 64, cudaMemcpyDefault) || cudaMemcpy(t.signals, nothing.data(), 16, cudaMemcpyDefault));
    MUST(cudaDeviceSynchronize());
    shmem_barrier_all();
    launch(nullptr, blocks, threads, kernel, t, arguments...);
    MUST(shmemx_barrier_all_on_stream(nullptr) || cudaDeviceSynchronize());
    MUST(*t.failure);
}

static void count_with_the_cpu(Test t, int increments) {
    long got[6];
    run(t, BLOCKS, THREADS, atomics);
    /* Again, while the CPU adds too. */
    launch(nullptr, 1, THREADS, atomics, t);
    for (int i = 0; i < increments; i++) shmem_long_atomic_inc(t.data, 0);
    shmem_quiet();
    MUST(shmemx_barrier_all_on_stream(nullptr) || cudaDeviceSynchronize() || cudaMemcpy(got, t.data, sizeof got, cudaMemcpyDefault));
    const long all = (1l << THREADS) - 1;
    CHECK(got[2] == all && *t.failure == 0);
    CHECK(me != 0 || (got[0] == pes * (3 * 3 * THREADS + increments) && got[1] == all && got[3] == 1 && got[5] == 3 * pes));
}

static void triggers(Test t) {
    const int arrivals[] = {BLOCKS * THREADS, BLOCKS * 2, BLOCKS};
    for (int form = 0; form < 3; form++) {
        shmemx_plan_t plan;
        shmemx_trigger trigger;
        shmem_req_h request;
        MUST(shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
        /* A plan that has already run can still be given a trigger. */
        MUST(shmemx_plan_start(plan, 5, &request) || shmem_req_wait(&request));
        CHECK(shmemx_plan_trigger(plan, 0, &trigger) == SHMEMX_ERR_FAILED);
        MUST(shmemx_plan_trigger(plan, arrivals[form], &trigger) || shmemx_plan_sync(plan));
        MUST(shmemx_plan_long_put_signal(plan, t.data, t.data + WORDS, BLOCKS * THREADS, t.signals, 1, SHMEM_SIGNAL_ADD, next));
        MUST(shmemx_plan_signal(plan, t.signals, 1, SHMEM_SIGNAL_ADD, me) || shmemx_plan_start(plan, ROUNDS, &request));
        run(t, BLOCKS, THREADS, trigger_brings_writes, trigger, form);
        MUST(shmem_req_wait(&request));
        shmemx_plan_destroy(plan);
    }
}

__global__ void put_to(Test t, long *dest, int pe) { t.gpu.p(dest, 1, pe), t.gpu.quiet(); }

__global__ void await_payload(Test t) {
    t.gpu.signal_wait_until(t.signals, SHMEM_CMP_EQ, 1);
    for (int i = 0; i < WORDS; i++) EXPECT(t.data[i] == t.previous);
}

/* The kernel waits for data that must be copied to the device while no thread can call CUDA. */
static void implicit_synchronisation(Test t) {
    void *block;
    *t.signals = 0, shmem_barrier_all();
    MUST(cudaMalloc(&block, 8));
    launch(nullptr, 1, 1, await_payload, t);
    while_in_cuda_free(block, [&] { shmem_long_put_signal(t.data, std::vector<long>(WORDS, me).data(), WORDS, t.signals, 1, SHMEM_SIGNAL_SET, next), shmem_quiet(); });
    MUST(*t.failure);
}

static void litmus_tests(Test t) {
    run(t, 1, THREADS, device_signal_brings_payload, SHMEM_SIGNAL_SET);
    if (!IS_SANITIZED || !shmem_ptr(t.signals, me) || t.signals == static_signals) run(t, 1, THREADS, device_signal_brings_payload, SHMEM_SIGNAL_ADD);
    for (const auto scope : {shmemx_scope::block, shmemx_scope::device, shmemx_scope::node, shmemx_scope::job}) {
        /* The two narrow scopes cover only what the GPU addresses itself. */
        if (scope < shmemx_scope::node ? t.data == statics : scope == shmemx_scope::node && shmem_team_n_pes(SHMEM_TEAM_SHARED) < pes) continue;
        run(t, BLOCKS, THREADS, scope_orders_writes, scope, false);
        if (!IS_SANITIZED) run(t, BLOCKS, THREADS, scope_orders_writes, scope, true);
    }
}

/* The cases "address" and "pe" make a mistake on purpose, and run only if they are named. */
int main(int argc, char **argv) {
    chosen_case = argc > 1 ? argv[1] : nullptr;
    start(4 << 20);
    MUST(shmemx_cuda_device(&gpu));
    long *heap = zeros<long>(2 * LONG), *device = device_zeros<long>(2 * LONG);
    uint64_t *heap_signals = zeros<uint64_t>(2), *device_signals = device_zeros<uint64_t>(2);
    Test t = {gpu, heap, device_zeros<long>(2 * LONG), zeros<long>(1), heap_signals, next, previous};
    if (chosen_case && runs("address")) run(t, 1, 1, put_to, (long *)8, 0);
    if (chosen_case && runs("pe")) run(t, 1, 1, put_to, heap, pes);
    if (runs("store")) {
        run(t, 1, 1, put_to, heap, next);
        CHECK(*heap == 1);
    }
    if (runs("triggers")) triggers(t);
    const struct { const char *name; long *data; } kinds[] = {{"heap", heap}, {"device", device}, {"statics", statics}};
    for (const auto &kind : kinds) {
        if (!runs(kind.name)) continue;
        t.data = kind.data;
        for (uint64_t *signals : {heap_signals, device_signals, static_signals}) {
            t.signals = signals;
            if (!IS_SANITIZED || signals != static_signals || t.data == statics) litmus_tests(t);
        }
        run(t, 1, THREADS, long_transfers);
        if (pes > 2) run(t, 1, 1, device_quiet_reaches_a_third_pe);
        count_with_the_cpu(t, t.data == device ? 10 : 1000);
    }
    t.data = device, t.signals = heap_signals;
    if (!IS_SANITIZED && runs("free")) implicit_synchronisation(t);
    return finish();
}
