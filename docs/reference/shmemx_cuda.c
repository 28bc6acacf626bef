#include <shmemx.h>

/* Passes a halo on, once the stream's earlier kernels have filled the edge. */
void send_halo(double *halo, const double *edge, size_t len, uint64_t *arrived, uint64_t step, struct CUstream_st *stream) {
    const int next = (shmem_my_pe() + 1) % shmem_n_pes();
    shmemx_double_put_signal_on_stream(halo, edge, len, arrived, 1, SHMEM_SIGNAL_ADD, next, stream);
    shmemx_signal_wait_until_on_stream(arrived, SHMEM_CMP_GE, step + 1, stream);
}
