/* This library defines functions of the C library, of OpenMP and of MPI. It is loaded ahead of those
 * libraries, so it gets the calls that any code in the process makes, and passes them on. */
#ifndef FARSIDE_NEXT_H
#define FARSIDE_NEXT_H

#include "recorder.h"

/* The definition that `caller` would have called without this library. `version` may be null. */
void *find_next(const char *name, const char *version, uintptr_t caller);

#define NEXT_OF(Function, name, version) \
    ({ \
        static Function *_Atomic found; \
        if (!found) found = find_next(name, version, CALLER); \
        (Function *)found; \
    })
#define NEXT(name) NEXT_OF(__typeof__(name), #name, NULL)

#endif
