/* The functions that -fsanitize=thread calls before each load and store. They are linked into each
 * executable or library, so that the calls are direct. */
#include "../runs.h"

/* It is never written. Every access misses in it. */
static struct run no_runs[OPEN_RUNS];
static __thread struct run *runs __attribute__((tls_model("initial-exec"))) = no_runs;

__attribute__((noinline, cold)) static void begin_run(uintptr_t address, size_t len, enum run_kind kind, uintptr_t code) {
    struct run *table = farside_check_access_v1(address, len, kind, code);
    if (table) runs = table;
}

__attribute__((always_inline)) static inline void record(void *pointer, size_t len, enum run_kind kind, uintptr_t code) {
    struct run *run = &runs[run_index(code)];
    const uintptr_t skip = (uintptr_t)pointer - run->start;
    if (__builtin_expect(run->code != code || skip > run->len, 0)) begin_run((uintptr_t)pointer, len, kind, code);
    else if (skip + len > run->len) run->len = skip + len;
}

/* A volatile store may set a flag, so the checker hears of it at once, even if it repeats an earlier
 * store. A run of the kind STORE is exempt: its bytes are on the thread's own stack. */
__attribute__((always_inline)) static inline void record_volatile_store(void *pointer, size_t len, uintptr_t code) {
    const struct run *run = &runs[run_index(code)];
    if (run->kind == VOLATILE_STORE && (uintptr_t)pointer != run->start + run->len) begin_run((uintptr_t)pointer, len, VOLATILE_STORE, code);
    else record(pointer, len, VOLATILE_STORE, code);
}

/* Each hook lies in one cache line. */
#define HOOK __attribute__((aligned(64))) void

#define HOOKS(prefix, N) \
    HOOK __tsan_##prefix##read##N(void *pointer) { record(pointer, N, LOAD, CALLER); } \
    HOOK __tsan_##prefix##write##N(void *pointer) { record(pointer, N, STORE, CALLER); } \
    HOOK __tsan_##prefix##volatile_read##N(void *pointer) { record(pointer, N, VOLATILE_LOAD, CALLER); } \
    HOOK __tsan_##prefix##volatile_write##N(void *pointer) { record_volatile_store(pointer, N, CALLER); }

HOOKS(, 1) HOOKS(, 2) HOOKS(, 4) HOOKS(, 8) HOOKS(, 16)
HOOKS(unaligned_, 2) HOOKS(unaligned_, 4) HOOKS(unaligned_, 8) HOOKS(unaligned_, 16)

void __tsan_read_range(void *pointer, size_t len) { record(pointer, len, LOAD, CALLER); }
void __tsan_write_range(void *pointer, size_t len) { record(pointer, len, STORE, CALLER); }
void __tsan_vptr_read(void **pointer) { record(pointer, sizeof *pointer, LOAD, CALLER); }

void __tsan_vptr_update(void **pointer, void *value) {
    if (*pointer != value) record(pointer, sizeof *pointer, STORE, CALLER);
}

/* For strings.c. One call may read and write, and the two need runs of their own. So the load gets an
 * address inside the call instruction, which has the same source line. */
void farside_record_call(const void *pointer, size_t len, enum run_kind kind, uintptr_t code) {
    if (len > 0) record((void *)pointer, len, kind, kind == LOAD ? code - 1 : code);
}

void __tsan_init(void) { farside_check_init_v1(); }
void __tsan_acquire(void *object) { farside_check_acquire_v1(object); }
void __tsan_release(void *object) { farside_check_release_v1(object); }

/* The checker keeps no stack traces. The C++ library annotates locks whose atomics it sees anyway. */
#define IGNORED(name) void __tsan_##name(void) {}
IGNORED(func_entry) IGNORED(func_exit)
IGNORED(mutex_create) IGNORED(mutex_destroy) IGNORED(mutex_pre_lock) IGNORED(mutex_post_lock)
IGNORED(mutex_pre_unlock) IGNORED(mutex_post_unlock) IGNORED(mutex_pre_signal) IGNORED(mutex_post_signal)
