/* OpenSHMEM 1.6, as Farside implements it. Names that start with FARSIDE_ or farside_ are private. */
#ifndef FARSIDE_SHMEM_H
#define FARSIDE_SHMEM_H

#include <stddef.h>
#include <stdint.h>

/* Bypass the PLT, which would add a third to the cost of a small put. */
#ifdef __has_attribute
#if __has_attribute(__noplt__)
#define FARSIDE_API __attribute__((__noplt__))
#endif
#endif
#ifndef FARSIDE_API
#define FARSIDE_API
#endif

#ifdef __GNUC__
#define FARSIDE_NORETURN __attribute__((__noreturn__))
#define FARSIDE_EXTENSION __extension__
#else
#define FARSIDE_NORETURN
#define FARSIDE_EXTENSION
#endif

#ifdef __cplusplus
#define FARSIDE_HANDLE(type, value) (reinterpret_cast<type>(value))
extern "C" {
#else
#define FARSIDE_HANDLE(type, value) ((type)value)
#endif

typedef struct farside_ctx *shmem_ctx_t;
typedef struct farside_team *shmem_team_t;
typedef struct farside_request *shmem_req_h;
typedef struct {
    int num_contexts;
} shmem_team_config_t;
typedef struct {
    size_t total_ops;
} shmem_ctx_session_config_t;

/* <complex.h> is left out, because its macro I breaks programs that use the name. */
FARSIDE_EXTENSION typedef double _Complex farside_complexd_t;
FARSIDE_EXTENSION typedef float _Complex farside_complexf_t;

#define SHMEM_VENDOR_STRING @VENDOR@
#define _SHMEM_VENDOR_STRING SHMEM_VENDOR_STRING
@CONSTANTS@

/* shmem4py defines a routine itself unless it is told that the library has it. */
#ifdef Py_PYTHON_H
#define PySHMEM_HAVE_SHMEM_CTX_INVALID 1
#define PySHMEM_HAVE_shmem_alltoall 1
#define PySHMEM_HAVE_shmem_alltoallmem 1
#define PySHMEM_HAVE_shmem_alltoalls 1
#define PySHMEM_HAVE_shmem_alltoallsmem 1
#define PySHMEM_HAVE_shmem_amo_nbi 1
#define PySHMEM_HAVE_shmem_broadcast 1
#define PySHMEM_HAVE_shmem_broadcastmem 1
#define PySHMEM_HAVE_shmem_collect 1
#define PySHMEM_HAVE_shmem_collectmem 1
#define PySHMEM_HAVE_shmem_fcollect 1
#define PySHMEM_HAVE_shmem_fcollectmem 1
#define PySHMEM_HAVE_shmem_malloc_with_hints 1
#define PySHMEM_HAVE_shmem_pcontrol 1
#define PySHMEM_HAVE_shmem_put_signal 1
#define PySHMEM_HAVE_shmem_reduce 1
#define PySHMEM_HAVE_shmem_signal_fetch 1
#define PySHMEM_HAVE_shmem_signal_wait_until 1
#define PySHMEM_HAVE_shmem_team_t 1
#define PySHMEM_HAVE_shmem_wait_test_many 1
#endif

@PROTOTYPES@

#ifdef SHMEMX_INLINE
#include "farside/inline.h"
#endif

#ifdef __cplusplus
}

extern "C++" {
#define FARSIDE_IS_COMPLEX(class_, type) \
    static_cast<void>(sizeof(char[sizeof(class_) == sizeof(type) ? 1 : -1]) + sizeof(dest->imag()))
inline int shmem_sync(shmem_team_t team) { return shmem_team_sync(team); }
inline int shmem_sync_nb(shmem_team_t team, shmem_req_h *request) { return shmem_team_sync_nb(team, request); }
inline void shmem_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) { shmem_ctx_signal_set(ctx, sig_addr, signal, pe); }
inline void shmem_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) { shmem_ctx_signal_add(ctx, sig_addr, signal, pe); }
@OVERLOADS@
}

#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L

#define FARSIDE_FIRST(first, ...) (first)
#define FARSIDE_SECOND(first, second, ...) (second)
#define FARSIDE_FIFTH(first, second, third, fourth, fifth, ...) fifth
/* Calling this is an error: the routine has no form for the pointer's type. */
#define FARSIDE_NO_SUCH_TYPE ((struct farside_no_routine_for_this_type *)0)
#define shmem_sync(...) FARSIDE_FIFTH(__VA_ARGS__, shmem_sync, shmem_sync, shmem_sync, shmem_team_sync, 0)(__VA_ARGS__)
#define shmem_sync_nb shmem_team_sync_nb
#define shmem_signal_set(...) FARSIDE_FIFTH(__VA_ARGS__, shmem_ctx_signal_set, shmem_signal_set, 0)(__VA_ARGS__)
#define shmem_signal_add(...) FARSIDE_FIFTH(__VA_ARGS__, shmem_ctx_signal_add, shmem_signal_add, 0)(__VA_ARGS__)
@MACROS@

#endif
#endif
