/* It is built as nvcc's --default-stream per-thread builds a program. Stream 0 is then the calling thread's own. */
#include "check.cuh"

int main() {
    start(0);
    uint64_t *signals = zeros<uint64_t>(2);
    MUST(shmemx_signal_wait_until_on_stream(&signals[0], SHMEM_CMP_EQ, 1, 0));
    CHECK(cudaStreamQuery(0) == cudaErrorNotReady);
    /* Another thread's stream 0 does not wait behind this one. */
    std::thread([&] { MUST(cudaSetDevice(choose_gpu()) || cudaStreamQuery(0)); }).join();
    shmem_signal_set(&signals[0], 1, me);
    MUST(shmemx_put_on_stream(&signals[1], &signals[0], 1, me, 0));
    MUST(cudaStreamSynchronize(0));
    CHECK(signals[1] == 1);
    return finish();
}
