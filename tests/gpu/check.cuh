/* What every GPU test starts from. Each runs on any number of PEs, on a GPU or on the doubles. */
#include "../../examples/gpu.cuh"

#include <cstring>
#include <thread>
#include <unistd.h>
#include <vector>

#define CHECK(condition) MUST(!(condition))

static int me, pes, next, previous;

inline void start(size_t device_bytes) {
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    MUST(shmemx_cuda_init(choose_gpu(), 32 << 20, device_bytes));
}

/* A program's argument, if it has one, is the only case to run. A report shows how far a run has got, since each case is announced. */
static const char *chosen_case;
inline bool runs(const char *name) {
    const bool is_chosen = !chosen_case || !strcmp(chosen_case, name);
    if (is_chosen && me == 0) fprintf(stderr, "case %s\n", name);
    return is_chosen;
}

/* Calls cudaFree, which keeps other threads out of the driver until the GPU is idle. Meanwhile another thread does `work`. */
template <class Work> void while_in_cuda_free(void *block, Work work) {
    std::thread other([&] { usleep(100000), work(); });
    MUST(cudaFree(block));
    other.join();
}

inline int finish() {
    shmem_finalize();
    if (me == 0) puts("passed");
    return 0;
}

template <class T> T *zeros(size_t count) { return static_cast<T *>(shmem_calloc(count, sizeof(T))); }

template <class T> T *device_zeros(size_t count) {
    T *block = static_cast<T *>(shmemx_cuda_malloc(count * sizeof(T)));
    MUST(cudaMemset(block, 0, count * sizeof(T)));
    MUST(cudaDeviceSynchronize());
    shmem_barrier_all();
    return block;
}
