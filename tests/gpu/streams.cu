/* The routines on streams, with every kind of memory on both sides. It has no kernel. */
#include "check.cuh"

/* Longer than the copy slot's buffer and than the staging buffer. */
constexpr size_t LONG = 150000;
using Words = std::vector<long>;
static cudaStream_t stream;
static uint64_t *pinned_signal, static_signal;
static long statics[2][4 * LONG];

static Words pattern(long round, int pe, size_t count) {
    Words words(count);
    for (size_t i = 0; i < count; i++) words[i] = round * 100000000 + pe * 1000000 + i;
    return words;
}

/* These two do not give CUDA the symmetric heap, where a block may lie in several registrations. */
static void write(long *to, const Words &words) {
    if (shmem_ptr(to, me)) return void(std::copy(words.begin(), words.end(), to));
    MUST(cudaMemcpy(to, words.data(), 8 * words.size(), cudaMemcpyDefault));
    MUST(cudaStreamSynchronize(nullptr));
}

static Words read(const long *from, size_t count) {
    if (shmem_ptr(from, me)) return Words(from, from + count);
    Words words(count);
    MUST(cudaMemcpy(words.data(), from, 8 * count, cudaMemcpyDefault));
    return words;
}

static void barrier() {
    MUST(shmemx_barrier_all_on_stream(stream));
    MUST(cudaStreamSynchronize(stream));
}

static void transfers(long *remote, long *local) {
    static long round;
    uint64_t signals[2] = {0, 0};
    static_signal = *pinned_signal = 0;
    for (const size_t count : {size_t(0), size_t(3), LONG}) {
        write(local, pattern(++round, me, count)), shmem_barrier_all();
        MUST(shmemx_long_put_on_stream(remote, local, count, next, stream));
        barrier();
        CHECK(read(remote, count) == pattern(round, previous, count));

        const int which = round / 2 % 2, op = round % 2 ? SHMEM_SIGNAL_SET : SHMEM_SIGNAL_ADD;
        uint64_t *word = which ? pinned_signal : &static_signal, value = ++signals[which];
        write(local, pattern(-round, me, count)), shmem_barrier_all();
        MUST(shmemx_putmem_signal_on_stream(remote, local, 8 * count, word, op == SHMEM_SIGNAL_SET ? value : 1, op, next, stream));
        MUST(shmemx_signal_wait_until_on_stream(word, SHMEM_CMP_GE, value, stream));
        MUST(cudaStreamSynchronize(stream));
        CHECK(read(remote, count) == pattern(-round, previous, count));

        write(remote, pattern(round, me, count)), shmem_barrier_all();
        MUST(shmemx_get_nbi_on_stream(local, remote, count, next, stream));
        barrier();
        CHECK(read(local, count) == pattern(round, next, count));
    }
}

static void collectives(long *dest, long *source) {
    for (const size_t count : {size_t(1), LONG}) {
        const auto part = [&](int index) { return read(dest + index * count, count); };
        write(source, pattern(1, me, pes * count));
        MUST(shmemx_long_broadcast_on_stream(SHMEM_TEAM_WORLD, dest, source, count, pes - 1, stream));
        barrier();
        CHECK(part(0) == pattern(1, pes - 1, count));
        MUST(shmemx_long_max_reduce_on_stream(SHMEM_TEAM_WORLD, dest + count, source, count, stream));
        barrier();
        CHECK(part(1) == pattern(1, pes - 1, count));
        MUST(shmemx_fcollectmem_on_stream(SHMEM_TEAM_WORLD, dest, source, 8 * count, stream));
        barrier();
        for (int pe = 0; pe < pes; pe++) CHECK(part(pe) == pattern(1, pe, count));
        MUST(shmemx_alltoall_on_stream(SHMEM_TEAM_WORLD, dest, source, count, stream));
        barrier();
        const Words all = read(dest, pes * count);
        for (size_t i = 0; i < all.size(); i++) CHECK(all[i] == long(100000000 + i / count * 1000000 + me * count + i % count));
    }
}

/* Every call returns while the stream is held, and nothing is read or written until it goes on. */
static void nothing_happens_early(long *inbox, long *outbox) {
    const struct { int cmp; uint64_t before, value, after; } waits[] = {
        {SHMEM_CMP_EQ, 9, 5, 5}, {SHMEM_CMP_NE, 5, 5, 4}, {SHMEM_CMP_GT, 5, 5, 6}, {SHMEM_CMP_GE, 4, 5, 5}, {SHMEM_CMP_LT, 5, 5, 4},
        {SHMEM_CMP_LE, 6, 5, 5}, {SHMEM_CMP_GE, 0, UINT64_MAX, UINT64_MAX}};
    for (const auto &wait : waits) {
        *pinned_signal = wait.before, inbox[0] = inbox[1] = *outbox = 0, shmem_barrier_all();
        MUST(shmemx_signal_wait_until_on_stream(pinned_signal, wait.cmp, wait.value, stream));
        MUST(shmemx_long_put_on_stream(inbox, outbox, 1, next, stream));
        MUST(shmemx_long_sum_reduce_on_stream(SHMEM_TEAM_WORLD, inbox + 1, outbox, 1, stream));
        MUST(shmemx_barrier_on_stream(SHMEM_TEAM_WORLD, stream));
        usleep(3000);
        CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
        *outbox = 7, shmem_barrier_all(), shmem_signal_set(pinned_signal, wait.after, me);
        MUST(cudaStreamSynchronize(stream));
        CHECK(inbox[0] == 7 && inbox[1] == 7 * pes);
    }
}

static void plans(long *inbox, long *outbox) {
    shmemx_plan_t plan;
    shmem_req_h request;
    *pinned_signal = *inbox = 0, *outbox = 5, shmem_barrier_all();
    MUST(shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    MUST(shmemx_plan_wait(plan, pinned_signal, 1, 1) || shmemx_plan_long_atomic_add(plan, inbox, 5, next));
    MUST(shmemx_plan_start_on_stream(plan, 3, stream));
    MUST(shmemx_signal_op_on_stream(pinned_signal, 2, SHMEM_SIGNAL_SET, me, stream));
    MUST(shmemx_plan_wait_on_stream(plan, stream));
    shmem_long_wait_until(inbox, SHMEM_CMP_GE, 10), shmem_signal_wait_until(pinned_signal, SHMEM_CMP_EQ, 2);
    CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
    shmem_signal_set(pinned_signal, 3, me), barrier();
    CHECK(*inbox == 15);

    /* A cancel lets the stream go on. */
    MUST(shmemx_plan_start(plan, 1, &request) || shmemx_req_wait_on_stream(request, stream));
    usleep(3000);
    CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
    shmemx_plan_destroy(plan);
    MUST(cudaStreamSynchronize(stream));
    CHECK(shmem_req_wait(&request) == SHMEMX_ERR_CANCELLED);
}

/* Uses more CUDA streams than there are stream queues. */
static void many_streams() {
    *pinned_signal = 0, shmem_barrier_all();
    for (int i = 0; i < 40; i++) {
        const cudaStream_t other = new_stream();
        MUST(shmemx_signal_op_on_stream(pinned_signal, 1, SHMEM_SIGNAL_ADD, next, other) || shmemx_quiet_on_stream(other));
        MUST(cudaStreamSynchronize(other));
    }
    shmem_barrier_all();
    CHECK(*pinned_signal == 40);
}

static void refusals(long *on_device) {
    long on_stack = 0;
    shmemx_trigger trigger;
    CHECK(shmemx_long_put_on_stream(&on_stack, &on_stack, 1, 0, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_putmem_on_stream(on_device, on_device, 1, pes, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_getmem_on_stream(&on_stack, on_device, size_t(1) << 40, 0, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_signal_op_on_stream((uint64_t *)on_device, 1, SHMEM_SIGNAL_SET, 0, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_plan_trigger(SHMEMX_PLAN_INVALID, 1, &trigger) == SHMEMX_ERR_FAILED);
    CHECK(!shmemx_cuda_malloc(size_t(1) << 40) && shmemx_cuda_init(0, 0, 0) == SHMEMX_ERR_FAILED);
    shmemx_plan_t plan;
    MUST(shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    CHECK(shmemx_plan_long_put(plan, statics[0], on_device, 1, 0) && shmemx_plan_wait(plan, (uint64_t *)on_device, 1, 1));
    CHECK(shmemx_plan_long_get(plan, statics[0], on_device, 16 << 20, 0) && shmemx_region_register(on_device, 8));
    shmemx_plan_destroy(plan);
    CHECK(shmemx_cuda_ptr(on_device, me) == on_device && !shmemx_cuda_ptr(statics, me));
    CHECK(!shmemx_cuda_ptr(pinned_signal, next) == !shmem_ptr(pinned_signal, next));
}

/* The least that has to work: the GPU writes a word of pinned memory, and waits for one. */
static void first_signal() {
    MUST(shmemx_signal_op_on_stream(pinned_signal, 1, SHMEM_SIGNAL_SET, me, stream) || shmemx_signal_wait_until_on_stream(pinned_signal, SHMEM_CMP_EQ, 2, stream));
    shmem_signal_wait_until(pinned_signal, SHMEM_CMP_EQ, 1), shmem_signal_set(pinned_signal, 2, me);
    MUST(cudaStreamSynchronize(stream));
}

static void cpu_routines(long *device) {
    for (const size_t count : {size_t(1), LONG}) {
        Words got(count);
        *pinned_signal = 0, shmem_barrier_all();
        shmem_long_put_signal(device, pattern(3, me, count).data(), count, pinned_signal, 1, SHMEM_SIGNAL_ADD, next);
        shmem_signal_wait_until(pinned_signal, SHMEM_CMP_EQ, 1);
        CHECK(read(device, count) == pattern(3, previous, count));
        shmem_long_put_nbi(device + LONG, device, count, previous), shmem_barrier_all();
        shmem_getmem((char *)got.data() + 1, (char *)(device + LONG) + 1, 8 * count - 1, next), *(char *)got.data() = shmem_char_g((char *)(device + LONG), next);
        CHECK(got == pattern(3, next, count));
    }
    const long column[3] = {7, 8, 9};
    shmem_barrier_all(), write(device, Words(8)), shmem_barrier_all();
    shmem_long_iput(device + 2, column, 2, 1, 3, next);
    CHECK(shmem_long_atomic_fetch_add(device, 5, 0) % 5 == 0 && shmem_int_atomic_compare_swap((int *)(device + 1), 0, 3, next) == 0);
    shmem_barrier_all();
    CHECK(read(device + 1, 7) == Words({3, 7, 0, 8, 0, 9, 0}) && shmem_long_atomic_fetch(device, 0) == 5 * pes && shmem_addr_accessible(device, next));
    shmem_barrier_all();
    uint64_t *word = (uint64_t *)device + 1;
    shmem_uint64_atomic_or(word, 12, next), shmem_fence(), shmem_uint64_atomic_and(word, 13, next), shmem_fence();
    shmem_uint64_atomic_fetch_xor_nbi(word + 1, word, 7, next), shmem_barrier_all();
    CHECK(read(device + 1, 2) == Words({10, 13}));
}

static void plans_on_the_device(long *inbox, long *outbox) {
    shmemx_plan_t plan;
    *pinned_signal = 0, write(inbox + LONG, {0}), shmem_barrier_all();
    MUST(shmemx_plan_create(SHMEM_TEAM_WORLD, &plan) || shmemx_plan_long_atomic_inc(plan, inbox + LONG, next) || shmemx_plan_fence(plan));
    MUST(shmemx_plan_long_put_signal(plan, inbox, outbox, LONG, pinned_signal, 1, SHMEM_SIGNAL_ADD, next));
    for (long round = 1; round <= 2; round++) {
        write(outbox, pattern(round, me, LONG)), shmem_barrier_all();
        MUST(shmemx_plan_start_on_stream(plan, 1, stream) || shmemx_signal_wait_until_on_stream(pinned_signal, SHMEM_CMP_GE, round, stream));
        MUST(shmemx_plan_wait_on_stream(plan, stream) || cudaStreamSynchronize(stream));
        CHECK(read(inbox, LONG) == pattern(round, previous, LONG) && read(inbox + LONG, 1)[0] == round);
    }
    shmemx_plan_destroy(plan);
}

/* The bits of 1.0, and those of the number of PEs, in both 16-bit types. */
static void short_floats(long *dest, long *source) {
    const long halves[] = {0, 0x3c00, 0x4000, 0x4200, 0x4400}, bfloats[] = {0, 0x3f80, 0x4000, 0x4040, 0x4080}, each = 0x0001000100010001;
    write(source, {halves[1] * each, bfloats[1] * each, halves[me + 1] * each});
    MUST(shmemx_half_sum_reduce_on_stream(SHMEM_TEAM_WORLD, (shmemx_half_t *)dest, (shmemx_half_t *)source, 4, stream));
    MUST(shmemx_bfloat16_sum_reduce_on_stream(SHMEM_TEAM_WORLD, (shmemx_bfloat16_t *)(dest + 1), (shmemx_bfloat16_t *)(source + 1), 4, stream));
    MUST(shmemx_max_reduce_on_stream(SHMEM_TEAM_WORLD, (shmemx_half_t *)(dest + 2), (shmemx_half_t *)(source + 2), 4, stream));
    barrier();
    CHECK(read(dest, 3) == Words({halves[pes] * each, bfloats[pes] * each, halves[pes] * each}));
}

/* Each replay must wait for that replay's data, which the last PE is late with. The second graph takes over the epochs of the first. */
static void graphs(long *inbox, long *outbox, long *sums) {
    for (uint64_t *arrived : {pinned_signal, pinned_signal, &static_signal}) {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        *arrived = 0, shmem_barrier_all();
        MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        MUST(shmemx_long_put_signal_on_stream(inbox, outbox, LONG, arrived, 1, SHMEM_SIGNAL_ADD, next, stream));
        MUST(shmemx_signal_wait_epoch_on_stream(arrived, 1, 1, stream));
        MUST(shmemx_long_max_reduce_on_stream(SHMEM_TEAM_WORLD, sums, inbox, LONG, stream) || shmemx_barrier_all_on_stream(stream));
        MUST(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&executable, graph, 0) || cudaGraphDestroy(graph));
        for (long replay = 0; replay < 3; replay++) {
            usleep(me == pes - 1 ? 20000 : 0), write(outbox, pattern(replay, me, LONG));
            /* A call that is not captured may follow at once. */
            MUST(cudaGraphLaunch(executable, stream));
            barrier();
            CHECK(*arrived >= uint64_t(replay + 1) && read(sums, LONG) == pattern(replay, pes - 1, LONG));
        }
        MUST(cudaGraphExecDestroy(executable));
    }
}

/* Alone in a graph, so that nothing else holds a replay back. */
static void epochs() {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    *pinned_signal = 0;
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) || shmemx_signal_wait_epoch_on_stream(pinned_signal, 5, 10, stream));
    MUST(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&executable, graph, 0) || cudaGraphDestroy(graph));
    for (uint64_t value = 5; value <= 25; value += 10) {
        shmem_signal_set(pinned_signal, value - 1, me);
        MUST(cudaGraphLaunch(executable, stream));
        usleep(5000);
        CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
        shmem_signal_set(pinned_signal, value, me);
        MUST(cudaStreamSynchronize(stream));
    }
    MUST(cudaGraphExecDestroy(executable));
}

/* The stream waits for data that must be copied to the device while no thread can call CUDA. */
static void implicit_synchronisation(long *device) {
    void *block;
    *pinned_signal = 0, shmem_barrier_all();
    MUST(cudaMalloc(&block, 8) || shmemx_signal_wait_until_on_stream(pinned_signal, SHMEM_CMP_EQ, 1, stream));
    while_in_cuda_free(block, [&] { shmem_long_put_signal(device, pattern(4, me, LONG).data(), LONG, pinned_signal, 1, SHMEM_SIGNAL_SET, next), shmem_quiet(); });
    CHECK(read(device, LONG) == pattern(4, previous, LONG));
}

/* The program has registered part of a block before init. So a copy of that block would span three registrations. */
static void registered_pages() {
    shmem_init();
    long *block = (long *)shmem_align(1 << 16, 8 * LONG), *middle = block + (1 << 14) + 9;
    MUST(cudaSetDevice(choose_gpu()) || cudaHostRegister(middle, 50000, cudaHostRegisterDefault));
    start(4 << 20), pinned_signal = zeros<uint64_t>(1);
    long *device = device_zeros<long>(LONG);
    transfers(device, block);
    shmem_barrier_all(), write(device, {me + 1}), shmem_barrier_all();
    MUST(shmemx_long_get_on_stream(middle, device, 1, next, stream) || shmemx_signal_op_on_stream((uint64_t *)middle - 1, 7, SHMEM_SIGNAL_SET, me, stream));
    barrier();
    CHECK(*middle == next + 1 && middle[-1] == 7 && shmemx_cuda_ptr(middle - 1, me));
    shmem_finalize(), shmem_finalize();
    MUST(cudaHostUnregister(middle));
}

int main(int argc, char **argv) {
    chosen_case = argc > 1 ? argv[1] : nullptr;
    start(16 << 20);
    CHECK(pes <= 4);
    stream = new_stream(), pinned_signal = zeros<uint64_t>(1);
    long *heap = zeros<long>(8 * LONG), *device = device_zeros<long>(8 * LONG), *private_device;
    Words private_host(LONG);
    MUST(cudaMalloc((void **)&private_device, 8 * LONG));
    if (runs("signal")) first_signal();
    if (runs("agent")) nothing_happens_early(heap, heap + 2), many_streams();
    if (runs("transfers"))
        for (long *remote : {heap, device, statics[0]})
            for (long *local : {heap + LONG, device + LONG, private_device, private_host.data()}) transfers(remote, local);
    int gpus;
    MUST(cudaGetDeviceCount(&gpus));
    if (gpus > 1 && runs("other")) {
        long *on_other_gpu;
        MUST(cudaSetDevice((choose_gpu() + 1) % gpus) || cudaMalloc((void **)&on_other_gpu, 8 * LONG) || cudaSetDevice(choose_gpu()));
        transfers(statics[0], on_other_gpu), transfers(device, on_other_gpu);
    }
    if (runs("collectives")) collectives(heap, heap + 4 * LONG), collectives(device, device + 4 * LONG), collectives(statics[0], device), short_floats(device, device + 4);
    if (runs("graphs")) epochs(), graphs(device, device + LONG, device + 2 * LONG), graphs(heap, private_device, heap + LONG);
    if (runs("cpu")) cpu_routines(device);
    if (runs("plans")) plans(heap, heap + 2), plans_on_the_device(device, device + 2 * LONG);
    if (runs("free")) implicit_synchronisation(device);
    if (runs("limits")) {
        refusals(device);
        /* A block that the pinned part has no room for lies wholly past it. */
        long *large = zeros<long>(4 << 20);
        write(large, Words(4 << 20, 1)), transfers(large, device);
        shmemx_cuda_free(device);
        CHECK(shmemx_cuda_malloc(16 << 20) == device);
    }
    /* Everything works again after a finalize and a new init. This one has no device heap, so the GPU waits with no kernel. */
    if (runs("no_heap")) {
        shmem_finalize(), start(0), pinned_signal = zeros<uint64_t>(1), heap = zeros<long>(LONG);
        first_signal(), nothing_happens_early(heap, heap + 2), transfers(statics[0], private_device), transfers(heap, private_device);
    }
    if (runs("registered")) shmem_finalize(), registered_pages(), shmem_init();
    return finish();
}
