/* Jacobi's method on a torus whose rows are split among the PEs. It runs with each way of exchanging the edges,
 * times it, and checks the answer against the CPU's.
 *
 *     nvcc -O2 -arch=native jacobi.cu -I PREFIX/include -L PREFIX/lib -lshmem -Xlinker -rpath=PREFIX/lib -o jacobi
 *     oshrun -n 2 ./jacobi [STEPS]
 *
 * The grid is small and has one block, so a step's time is mostly its exchange. */
#include "gpu.cuh"

#include <math.h>
#include <vector>

constexpr int WIDTH = 128, ROWS = 4, THREADS = 64;
using Row = double[WIDTH];

/* Even and odd steps use different halves of each array, so a fast neighbour overwrites nothing that is in use.
 * Side 0 is the PE above, and side 1 the one below. */
struct Solver {
    Row (*grid)[ROWS];
    Row (*outbox)[2], (*inbox)[2];
    uint64_t *arrived; /* For each side, how many steps' edges have arrived. */
    int neighbours[2];

    /* Computes step `step` from the previous step and its edges. Step 0 is the initial grid. */
    __device__ void compute(int step) const {
        const int old = (step + 1) % 2;
        for (int i = threadIdx.x; i < ROWS * WIDTH; i += THREADS) {
            const int y = i / WIDTH, x = i % WIDTH;
            if (step > 0) {
                const double *row = grid[old][y], *up = y ? grid[old][y - 1] : inbox[old][0], *down = y < ROWS - 1 ? grid[old][y + 1] : inbox[old][1];
                grid[step % 2][y][x] = (up[x] + down[x] + row[(x + 1) % WIDTH] + row[(x + WIDTH - 1) % WIDTH]) / 4;
            }
            if (y == 0 || y == ROWS - 1) outbox[step % 2][y != 0][x] = grid[step % 2][y][x];
        }
    }

    __device__ void await_edges(const shmemx_device &gpu, int step) const {
        if (threadIdx.x < 2) gpu.signal_wait_until(&arrived[threadIdx.x], SHMEM_CMP_GT, step);
        __syncthreads();
    }
};

__global__ void one_step(Solver s, int step) { s.compute(step); }

__global__ void all_steps_triggering(Solver s, int steps, shmemx_device gpu, shmemx_trigger even, shmemx_trigger odd) {
    for (int step = 0; step < steps; step++) {
        s.compute(step);
        (step % 2 ? odd : even).arrive_block();
        s.await_edges(gpu, step);
    }
}

__global__ void all_steps_putting(Solver s, int steps, shmemx_device gpu) {
    for (int step = 0; step < steps; step++) {
        s.compute(step);
        for (int side = 0; side < 2; side++)
            gpu.put_signal_block(s.inbox[step % 2][1 - side], s.outbox[step % 2][side], WIDTH, &s.arrived[1 - side], step + 1, SHMEM_SIGNAL_SET, s.neighbours[side]);
        s.await_edges(gpu, step);
    }
}

/* The baseline: the CPU waits for each kernel, exchanges, and launches the next. */
static void driven_by_cpu(Solver s, int steps, cudaStream_t stream) {
    for (int step = 0; step < steps; step++) {
        launch(stream, 1, THREADS, one_step, s, step);
        MUST(cudaStreamSynchronize(stream));
        for (int side = 0; side < 2; side++)
            shmem_double_put_signal(s.inbox[step % 2][1 - side], s.outbox[step % 2][side], WIDTH, &s.arrived[1 - side], step + 1, SHMEM_SIGNAL_SET, s.neighbours[side]);
        for (int side = 0; side < 2; side++) shmem_signal_wait_until(&s.arrived[side], SHMEM_CMP_GT, step);
    }
}

static void triggered_by_stream(Solver s, int steps, cudaStream_t stream) {
    for (int step = 0; step < steps; step++) {
        launch(stream, 1, THREADS, one_step, s, step);
        for (int side = 0; side < 2; side++)
            MUST(shmemx_double_put_signal_on_stream(s.inbox[step % 2][1 - side], s.outbox[step % 2][side], WIDTH, &s.arrived[1 - side], step + 1, SHMEM_SIGNAL_SET, s.neighbours[side], stream));
        for (int side = 0; side < 2; side++) MUST(shmemx_signal_wait_until_on_stream(&s.arrived[side], SHMEM_CMP_GT, step, stream));
    }
}

/* One run of the plan is two steps. */
static void triggered_by_kernel(Solver s, int steps, cudaStream_t stream) {
    shmemx_device gpu;
    shmemx_trigger triggers[2];
    shmemx_plan_t plan;
    shmem_req_h request;
    MUST(shmemx_cuda_device(&gpu));
    MUST(shmemx_plan_create(SHMEM_TEAM_WORLD, &plan));
    for (int half = 0; half < 2; half++) {
        MUST(shmemx_plan_trigger(plan, 1, &triggers[half]));
        for (int side = 0; side < 2; side++)
            MUST(shmemx_plan_double_put_signal(plan, s.inbox[half][1 - side], s.outbox[half][side], WIDTH, &s.arrived[1 - side], 1, SHMEM_SIGNAL_ADD, s.neighbours[side]));
    }
    MUST(shmemx_plan_start(plan, steps / 2, &request));
    launch(stream, 1, THREADS, all_steps_triggering, s, steps, gpu, triggers[0], triggers[1]);
    MUST(shmem_req_wait(&request));
    shmemx_plan_destroy(plan);
}

static void initiated_by_kernel(Solver s, int steps, cudaStream_t stream) {
    shmemx_device gpu;
    MUST(shmemx_cuda_device(&gpu));
    launch(stream, 1, THREADS, all_steps_putting, s, steps, gpu);
}

/* The whole torus, on the CPU. */
static std::vector<double> solve(int rows, int steps) {
    std::vector<double> now(rows * WIDTH), next(now);
    for (int i = 0; i < rows * WIDTH; i++) now[i] = i % 37 + i / WIDTH * 100 + i % WIDTH;
    for (int step = 1; step < steps; step++, now.swap(next))
        for (int y = 0; y < rows; y++)
            for (int x = 0; x < WIDTH; x++)
                next[y * WIDTH + x] = (now[(y + rows - 1) % rows * WIDTH + x] + now[(y + 1) % rows * WIDTH + x] + now[y * WIDTH + (x + 1) % WIDTH] + now[y * WIDTH + (x + WIDTH - 1) % WIDTH]) / 4;
    return now;
}

int main(int argc, char **argv) {
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes(), steps = argc > 1 ? atoi(argv[1]) : 2000;
    if (steps < 2 || steps % 2) fputs("STEPS must be even, and at least 2\n", stderr), shmem_global_exit(2);
    MUST(shmemx_cuda_init(choose_gpu(), 0, 1 << 20));
    const cudaStream_t stream = new_stream();
    const std::vector<double> first = solve(pes * ROWS, 1), expected = solve(pes * ROWS, steps);

    /* The CPU and plans work on the symmetric heap. A stream or a kernel can keep the edges in device memory. */
    const struct {
        const char *name;
        void (*run)(Solver, int, cudaStream_t);
        bool is_on_device;
    } modes[] = {{"CPU-driven", driven_by_cpu, false}, {"stream-triggered", triggered_by_stream, true},
                 {"kernel-triggered", triggered_by_kernel, false}, {"kernel-initiated", initiated_by_kernel, true}};
    int *wrong = (int *)shmem_calloc(1, sizeof(int));
    double baseline = 0;
    for (const auto &mode : modes) {
        Row (*boxes)[2] = (Row(*)[2])(mode.is_on_device ? shmemx_cuda_malloc : shmem_malloc)(8 * sizeof(Row));
        Solver s = {(Row(*)[ROWS])shmemx_cuda_malloc(2 * ROWS * sizeof(Row)), boxes, boxes + 2, (uint64_t *)shmem_malloc(16), {(me + pes - 1) % pes, (me + 1) % pes}};
        double time = 0, got[ROWS * WIDTH];
        for (const int count : {2, steps}) { /* The first run warms up. */
            MUST(cudaMemcpy(s.grid[0], &first[me * ROWS * WIDTH], sizeof got, cudaMemcpyHostToDevice));
            MUST(cudaDeviceSynchronize());
            s.arrived[0] = s.arrived[1] = 0;
            shmem_barrier_all();
            time = shmemx_wtime();
            mode.run(s, count, stream);
            MUST(cudaStreamSynchronize(stream));
            time = (shmemx_wtime() - time) / count;
            shmem_barrier_all();
        }
        MUST(cudaMemcpy(got, s.grid[1], sizeof got, cudaMemcpyDeviceToHost));
        for (int i = 0; i < ROWS * WIDTH; i++) *wrong |= !(fabs(got[i] - expected[me * ROWS * WIDTH + i]) < 1e-9);
        if (baseline == 0) baseline = time;
        if (me == 0) printf("%-17s %9.2f us a step, %.2f x the baseline\n", mode.name, time * 1e6, time / baseline);
        (mode.is_on_device ? shmemx_cuda_free : shmem_free)(boxes), shmemx_cuda_free(s.grid), shmem_free(s.arrived);
    }
    shmem_int_max_reduce(SHMEM_TEAM_WORLD, wrong, wrong, 1);
    const int status = *wrong;
    if (me == 0) puts(status ? "wrong" : "correct");
    shmem_finalize();
    return status;
}
