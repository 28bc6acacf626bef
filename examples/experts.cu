/* The dispatch and the combine of a mixture of experts, with one expert on each PE. In each step a router gives every token an expert. The token
 * travels there, is transformed, and comes back. Low-numbered experts get more tokens, so the counts are uneven, and only the GPU knows them.
 *
 * It runs with a kernel that communicates by itself, and driven by the CPU. It times both and checks their results. Build it as jacobi.cu.
 *
 *     oshrun -n 4 ./experts [STEPS] */
#include "gpu.cuh"

#include <vector>

constexpr int TOKENS = 48, WIDTH = 64, THREADS = 64;
using Token = float[WIDTH];

__host__ __device__ inline int route(int step, int pe, int token, int experts) {
    const unsigned draw = (unsigned(step * 7919 + pe * 104729 + token) * 2654435761u) >> 24;
    return draw * draw * experts >> 16;
}

__host__ __device__ inline float apply_expert(int expert, float value) { return value + (expert % 16 + 1); }

/* Block `peer` of a kernel does all that this PE exchanges with that PE, and each array has a row for each peer. A signal holds the step and
 * the number of tokens, so the count needs no message of its own. A row is free again once the peer has answered, so the steps need no barrier. */
struct Layer {
    int me, pes;
    Token *tokens;
    Token (*outbox)[TOKENS], (*inbox)[TOKENS], (*answers)[TOKENS], (*returned)[TOKENS];
    /* Which tokens are in each row of `outbox`, and how many. */
    int (*chosen)[TOKENS], *counts;
    uint64_t *dispatched, *combined;

    __host__ __device__ static uint64_t signal(int step, int count) { return uint64_t(step) << 32 | count; }

    __device__ void pack(int step, int peer) const {
        if (threadIdx.x == 0) {
            int count = 0;
            for (int token = 0; token < TOKENS; token++)
                if (route(step, me, token, pes) == peer) chosen[peer][count++] = token;
            counts[peer] = count;
        }
        __syncthreads();
        for (int i = threadIdx.x, count = counts[peer]; i < count * WIDTH; i += THREADS) outbox[peer][i / WIDTH][i % WIDTH] = tokens[chosen[peer][i / WIDTH]][i % WIDTH];
    }

    __device__ void compute(int peer, int count) const {
        for (int i = threadIdx.x; i < count * WIDTH; i += THREADS) answers[peer][i / WIDTH][i % WIDTH] = apply_expert(me, inbox[peer][i / WIDTH][i % WIDTH]);
    }

    __device__ void unpack(int peer) const {
        for (int i = threadIdx.x, count = counts[peer]; i < count * WIDTH; i += THREADS) tokens[chosen[peer][i / WIDTH]][i % WIDTH] = returned[peer][i / WIDTH][i % WIDTH];
    }
};

/* The blocks wait for other PEs' blocks, so they must all be resident. */
__global__ void whole_step(Layer l, int step, shmemx_device gpu) {
    const int peer = blockIdx.x;
    l.pack(step, peer);
    gpu.put_signal_block(l.inbox[l.me][0], l.outbox[peer][0], l.counts[peer] * WIDTH, &l.dispatched[l.me], l.signal(step, l.counts[peer]), SHMEM_SIGNAL_SET, peer);
    gpu.wait_until_block(&l.dispatched[peer], SHMEM_CMP_GE, l.signal(step, 0));
    const int count = uint32_t(gpu.g(&l.dispatched[peer], l.me));
    l.compute(peer, count);
    gpu.put_signal_block(l.returned[l.me][0], l.answers[peer][0], count * WIDTH, &l.combined[l.me], step, SHMEM_SIGNAL_SET, peer);
    gpu.wait_until_block(&l.combined[peer], SHMEM_CMP_GE, step);
    l.unpack(peer);
}

__global__ void pack(Layer l, int step) { l.pack(step, blockIdx.x); }
__global__ void compute(Layer l) { l.compute(blockIdx.x, uint32_t(l.dispatched[blockIdx.x])); }
__global__ void unpack(Layer l) { l.unpack(blockIdx.x); }

static void initiated_by_kernel(Layer l, int step, cudaStream_t stream) {
    shmemx_device gpu;
    MUST(shmemx_cuda_device(&gpu));
    launch(stream, l.pes, THREADS, whole_step, l, step, gpu);
}

/* The baseline: the CPU waits for each kernel, and reads the counts, before it can send. */
static void driven_by_cpu(Layer l, int step, cudaStream_t stream) {
    launch(stream, l.pes, THREADS, pack, l, step);
    MUST(cudaStreamSynchronize(stream));
    for (int peer = 0; peer < l.pes; peer++)
        shmem_float_put_signal(l.inbox[l.me][0], l.outbox[peer][0], l.counts[peer] * WIDTH, &l.dispatched[l.me], l.signal(step, l.counts[peer]), SHMEM_SIGNAL_SET, peer);
    shmem_uint64_wait_until_all(l.dispatched, l.pes, nullptr, SHMEM_CMP_GE, l.signal(step, 0));
    launch(stream, l.pes, THREADS, compute, l);
    MUST(cudaStreamSynchronize(stream));
    for (int peer = 0; peer < l.pes; peer++)
        shmem_float_put_signal(l.returned[l.me][0], l.answers[peer][0], uint32_t(l.dispatched[peer]) * WIDTH, &l.combined[l.me], step, SHMEM_SIGNAL_SET, peer);
    shmem_uint64_wait_until_all(l.combined, l.pes, nullptr, SHMEM_CMP_GE, step);
    launch(stream, l.pes, THREADS, unpack, l);
}

int main(int argc, char **argv) {
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes(), steps = argc > 1 ? atoi(argv[1]) : 500;
    if (steps < 2) fputs("STEPS must be at least 2\n", stderr), shmem_global_exit(2);
    const size_t row = TOKENS * sizeof(Token), room = (5 * pes + 1) * row + (1 << 20);
    MUST(shmemx_cuda_init(choose_gpu(), room + (8 << 20), room));
    const cudaStream_t stream = new_stream();
    std::vector<float> first(TOKENS * WIDTH), expected(first), got(first);
    for (int i = 0; i < TOKENS * WIDTH; i++) expected[i] = first[i] = me * TOKENS * WIDTH + i;
    for (int step = 1; step <= steps; step++)
        for (int i = 0; i < TOKENS * WIDTH; i++) expected[i] = apply_expert(route(step, me, i / WIDTH, pes), expected[i]);

    /* The CPU copies the symmetric heap fastest, and a kernel device memory. */
    const struct {
        const char *name;
        void (*run)(Layer, int, cudaStream_t);
        void *(*allocate)(size_t);
    } modes[] = {{"CPU-driven", driven_by_cpu, shmem_malloc}, {"kernel-initiated", initiated_by_kernel, shmemx_cuda_malloc}};
    int *wrong = (int *)shmem_calloc(1, sizeof(int));
    double baseline = 0;
    for (const auto &mode : modes) {
        Token(*rows)[TOKENS] = (Token(*)[TOKENS])mode.allocate(4 * pes * row);
        uint64_t *signals = (uint64_t *)shmem_calloc(2 * pes, sizeof(uint64_t));
        const Layer l = {me, pes, (Token *)shmemx_cuda_malloc(row), rows, rows + pes, rows + 2 * pes, rows + 3 * pes,
                         (int(*)[TOKENS])shmemx_cuda_malloc(pes * TOKENS * sizeof(int)), (int *)mode.allocate(pes * sizeof(int)), signals, signals + pes};
        MUST(cudaMemcpy(l.tokens, first.data(), row, cudaMemcpyHostToDevice) || cudaDeviceSynchronize());
        mode.run(l, 1, stream); /* The first step warms up. */
        MUST(cudaStreamSynchronize(stream));
        shmem_barrier_all();
        double time = shmemx_wtime();
        for (int step = 2; step <= steps; step++) mode.run(l, step, stream);
        MUST(shmemx_quiet_on_stream(stream) || cudaStreamSynchronize(stream));
        time = (shmemx_wtime() - time) / (steps - 1);
        MUST(cudaMemcpy(got.data(), l.tokens, row, cudaMemcpyDeviceToHost));
        *wrong |= got != expected;
        if (baseline == 0) baseline = time;
        if (me == 0) printf("%-17s %9.2f us a step, %.2f x the baseline\n", mode.name, time * 1e6, time / baseline);
    }
    shmem_int_max_reduce(SHMEM_TEAM_WORLD, wrong, wrong, 1);
    const int status = *wrong;
    if (me == 0) puts(status ? "wrong" : "correct");
    shmem_finalize();
    return status;
}
