/* The routines on streams, with every kind of memory on both sides. It has no kernel. */
#include "check.cuh"

/* Longer than a stream queue's buffer and than the staging buffer. */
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

static void write(long *to, const Words &words) {
    MUST(cudaMemcpy(to, words.data(), 8 * words.size(), cudaMemcpyDefault));
    MUST(cudaStreamSynchronize(nullptr));
}

static Words read(const long *from, size_t count) {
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
    cudaGraph_t graph;
    shmemx_trigger trigger;
    CHECK(shmemx_long_put_on_stream(&on_stack, &on_stack, 1, 0, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_putmem_on_stream(on_device, on_device, 1, pes, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_getmem_on_stream(&on_stack, on_device, size_t(1) << 40, 0, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_signal_op_on_stream((uint64_t *)on_device, 1, SHMEM_SIGNAL_SET, 0, stream) == SHMEMX_ERR_FAILED);
    CHECK(shmemx_plan_trigger(SHMEMX_PLAN_INVALID, 1, &trigger) == SHMEMX_ERR_FAILED);
    CHECK(!shmemx_cuda_malloc(size_t(1) << 40) && shmemx_cuda_init(0, 0, 0) == SHMEMX_ERR_FAILED);
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(shmemx_quiet_on_stream(stream) == SHMEMX_ERR_FAILED);
    MUST(cudaStreamEndCapture(stream, &graph));
    CHECK(shmemx_cuda_ptr(on_device, me) == on_device && !shmemx_cuda_ptr(statics, me));
    CHECK(!shmemx_cuda_ptr(pinned_signal, next) == !shmem_ptr(pinned_signal, next));
}

int main() {
    start(16 << 20);
    CHECK(pes <= 4);
    stream = new_stream(), pinned_signal = zeros<uint64_t>(1);
    long *heap = zeros<long>(8 * LONG), *device = device_zeros<long>(8 * LONG), *private_device;
    Words private_host(LONG);
    MUST(cudaMalloc((void **)&private_device, 8 * LONG));
    for (long *remote : {heap, device, statics[0]})
        for (long *local : {heap + LONG, device + LONG, private_device, private_host.data()}) transfers(remote, local);
    collectives(heap, heap + 4 * LONG), collectives(device, device + 4 * LONG), collectives(statics[0], device);
    nothing_happens_early(heap, heap + 2), plans(heap, heap + 2), many_streams(), refusals(device);
    /* A block that the pinned part has no room for lies wholly past it. */
    long *large = zeros<long>(4 << 20);
    write(large, Words(4 << 20, 1)), transfers(large, device);
    shmemx_cuda_free(device);
    CHECK(shmemx_cuda_malloc(16 << 20) == device);

    /* Everything works again after a finalize and a new init. */
    shmem_finalize(), start(1 << 20);
    device = device_zeros<long>(2), write(device, {me, me}), shmem_barrier_all();
    MUST(shmemx_long_put_on_stream(device, device + 1, 1, next, stream));
    barrier();
    CHECK(read(device, 1)[0] == previous);
    return finish();
}
