#define _GNU_SOURCE
#include "next.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

void *find_next(const char *name, const char *version, uintptr_t caller) {
    begin_ignoring();
    void *found = version ? dlvsym(RTLD_NEXT, name, version) : NULL;
    if (!found) found = dlsym(RTLD_NEXT, name);
    /* Python loads an extension and its MPI or OpenMP library where RTLD_NEXT does not look. */
    Dl_info info;
    if (!found && dladdr((void *)caller, &info)) {
        void *library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        found = library ? dlsym(library, name) : NULL;
    }
    end_ignoring();
    if (found) return found;
    fprintf(stderr, "farside: the program calls %s, but has loaded no library that defines it\n", name);
    abort();
}
