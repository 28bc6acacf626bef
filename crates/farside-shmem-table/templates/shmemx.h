/* Farside's extensions to OpenSHMEM, and Sandia OpenSHMEM's shmemx_ names for routines that have
 * since become standard. */
#ifndef FARSIDE_SHMEMX_H
#define FARSIDE_SHMEMX_H

#include "shmem.h"

#ifndef HAVE_SHMEMX_WTIME
#define HAVE_SHMEMX_WTIME 1
#endif
#define SHMEMX_TEAM_NODE SHMEM_TEAM_SHARED

typedef struct farside_plan *shmemx_plan_t;

typedef struct farside_mailbox *shmemx_mailbox_t;
typedef void shmemx_mailbox_handler_t(const void *items, size_t count, void *arg);

typedef struct {
    char bytes[128];
} shmemx_uniqueid_t;

/* IEEE 754's binary16, and the upper half of a float. Cast a pointer to your own type, such as _Float16, to one of these. */
typedef struct {
    uint16_t bits;
} shmemx_half_t;
typedef struct {
    uint16_t bits;
} shmemx_bfloat16_t;

/* A cudaStream_t points to a CUstream_st. shmemx_cuda.cuh defines the other two structs. */
struct CUstream_st;
struct shmemx_device;
struct shmemx_trigger;

@CONSTANTS@

#ifdef __cplusplus
extern "C" {
#endif

@PROTOTYPES@

/* Under nvcc's --default-stream per-thread, stream 0 is the calling thread's own. CUDA's handle for that stream is 2. */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define FARSIDE_PTSZ(head, call) \
    static __inline__ head { \
        if (!stream) stream = FARSIDE_HANDLE(struct CUstream_st *, 2); \
        return call; \
    }
@PER_THREAD@
#endif

#ifdef __cplusplus
}

extern "C++" {
inline void shmemx_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) { shmemx_ctx_signal_set(ctx, sig_addr, signal, pe); }
inline void shmemx_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) { shmemx_ctx_signal_add(ctx, sig_addr, signal, pe); }
@OVERLOADS@
}

#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L

#define shmemx_signal_set(...) FARSIDE_FIFTH(__VA_ARGS__, shmemx_ctx_signal_set, shmemx_signal_set, 0)(__VA_ARGS__)
#define shmemx_signal_add(...) FARSIDE_FIFTH(__VA_ARGS__, shmemx_ctx_signal_add, shmemx_signal_add, 0)(__VA_ARGS__)
@MACROS@

#endif
#endif
