/* A TEST DOUBLE of CUDA's language. With it, a .cu file is C++20, and each thread of a kernel is one of the host.
 * That tests the protocols. It says nothing about scopes, warps or the bus. */
#pragma once
#include <atomic>
#include <cstring>
#include <cuda_runtime_api.h>
#include <deque>
#include <functional>
#include <pthread.h>
#include <thread>
#include <unistd.h>
#include <vector>

/* std::barrier would order threads of different warps, in the eyes of ThreadSanitizer. */
struct Barrier {
    pthread_barrier_t barrier;
    Barrier(unsigned threads) { pthread_barrier_init(&barrier, nullptr, threads); }
    void arrive_and_wait() { pthread_barrier_wait(&barrier); }
    /* Whether any thread has passed true. */
    bool any(bool mine) {
        votes += mine, arrive_and_wait();
        const bool result = votes;
        return arrive_and_wait(), votes -= mine, arrive_and_wait(), result;
    }
    std::atomic<int> votes{0};
};

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;
inline thread_local Barrier *block_barrier, *warp_barrier;

inline void __syncthreads() { block_barrier->arrive_and_wait(); }
inline int __syncthreads_or(int vote) { return block_barrier->any(vote); }
inline void __syncwarp(unsigned) { warp_barrier->arrive_and_wait(); }
inline void __nanosleep(unsigned) { usleep(500); }

/* Grids and blocks have one dimension. The work is never freed, since a graph may run it again. */
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...), Arguments... arguments) {
    using Work = std::function<void()>;
    const auto run = [=, grid = config->gridDim, block = config->blockDim] {
        std::deque<Barrier> barriers;
        std::vector<std::jthread> threads;
        for (unsigned b = 0; b < grid.x; b++) {
            Barrier *whole = &barriers.emplace_back(block.x), *warp = nullptr;
            for (unsigned t = 0; t < block.x; t++) {
                if (t % 32 == 0) warp = &barriers.emplace_back(std::min(32u, block.x - t));
                threads.emplace_back([=] {
                    threadIdx = {t, 0, 0}, blockIdx = {b, 0, 0}, blockDim = block, gridDim = grid;
                    block_barrier = whole, warp_barrier = warp;
                    kernel(arguments...);
                });
            }
        }
    };
    return cudaLaunchHostFunc(config->stream, [](void *work) { (*static_cast<Work *>(work))(); }, new Work(run));
}
