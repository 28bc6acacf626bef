/* What the hooks that are linked into a program share with libfarside_check.so. Linked programs depend
 * on this layout, so the names that cross between the two carry a version.
 *
 * A *run* is the evenly spaced elements that one instruction has accessed since its thread last synchronised.
 * A loop over an array extends one run, so an access costs two comparisons and a store. */
#ifndef FARSIDE_RUNS_H
#define FARSIDE_RUNS_H

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define CALLER ((uintptr_t)__builtin_return_address(0))

/* The last two are the loads of memcpy and its kin, whose machine code says nothing about what the program does with the value. */
enum run_kind { LOAD, STORE, VOLATILE_LOAD, VOLATILE_STORE, DATA_LOAD, TESTED_LOAD };

struct open_run {
    /* The address that the hook returns to, or 0 in an unused entry. */
    uintptr_t code;
    /* The first element, and the one that would extend the run. */
    uintptr_t start, next;
    int32_t stride;
    uint16_t size, kind;
};

/* A thread has a table of this many open runs. Instructions within 2 KiB of each other do not collide. */
enum { OPEN_RUNS = 2048 };

static inline size_t run_index(uintptr_t code) { return code % OPEN_RUNS; }

/* Records an access that extends no open run. `size` is `len`, or 0 if the length of the instruction's accesses varies.
 * Returns the thread's table, or null if it has none. */
EXPORTED struct open_run *farside_check_access_v1(uintptr_t address, size_t len, size_t size, enum run_kind kind, uintptr_t code);

/* Call these before an atomic operation that writes, and after one that reads. */
EXPORTED void farside_check_atomic_store_v1(const volatile void *word, size_t len, uintptr_t code);
EXPORTED void farside_check_atomic_load_v1(const volatile void *word, size_t len, uintptr_t code);

/* What a thread does before it releases `object` comes before what any thread does after it next acquires `object`. */
EXPORTED void farside_check_release_v1(const volatile void *object);
EXPORTED void farside_check_acquire_v1(const volatile void *object);

/* Says that the process has instrumented code. */
EXPORTED void farside_check_init_v1(void);

#endif
