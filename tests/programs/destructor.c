/* A plugin that joins the job when it is asked to, and leaves as the process exits. */
#include "check.h"

void join(void) { start(); }

__attribute__((destructor)) static void leave(void) { shmem_barrier_all(), finish(); }
