/* The profiling interface: every routine again, under a name that a tool does not replace. */
#ifndef FARSIDE_PSHMEM_H
#define FARSIDE_PSHMEM_H

#include "shmemx.h"

#ifdef __cplusplus
extern "C" {
#endif

@PROTOTYPES@

#ifdef __cplusplus
}
#endif
#endif
