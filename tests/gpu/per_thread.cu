/* It is built as nvcc's --default-stream per-thread builds a program. Stream 0 is then the calling thread's own. */
#include "check.cuh"

int main() {
    start(0);
    uint64_t *signals = zeros<uint64_t>(2);
    MUST(shmemx_signal_wait_until_on_stream(&signals[0], SHMEM_CMP_EQ, 1, 0));
    CHECK(cudaStreamQuery(0) == cudaErrorNotReady);
    /* Another thread's stream 0 does not wait behind this one. */
    std::thread([&] { MUST(shmemx_put_signal_on_stream(&signals[1], &signals[1], 0, &signals[0], 1, SHMEM_SIGNAL_SET, me, 0)); }).join();
    MUST(cudaStreamSynchronize(0));
    return finish();
}
