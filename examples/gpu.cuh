/* What the CUDA examples share. */
#include <shmemx_cuda.cuh>
#include <stdio.h>
#include <stdlib.h>

/* CUDA's calls and Farside's both return 0 for success. */
#define MUST(call) \
    do { \
        if (const int code = (call)) fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, code), shmem_global_exit(1); \
    } while (0)

/* Load kernels eagerly: a lazy load at first launch may block behind a kernel that is spinning. */
[[maybe_unused]] static const int loads_eagerly = setenv("CUDA_MODULE_LOADING", "EAGER", 0);

/* Shares the node's GPUs out among its PEs, and returns this PE's. */
inline int choose_gpu() {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return 0; /* shmemx_cuda_init says what is missing. */
    const int device = shmem_team_my_pe(SHMEM_TEAM_SHARED) % count;
    MUST(cudaSetDevice(device));
    return device;
}

inline cudaStream_t new_stream() {
    cudaStream_t stream;
    MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

template <class... Parameters, class... Arguments>
void launch(cudaStream_t stream, unsigned blocks, unsigned threads, void (*kernel)(Parameters...), Arguments... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(blocks), config.blockDim = dim3(threads), config.stream = stream;
    MUST(cudaLaunchKernelEx(&config, kernel, arguments...));
}
