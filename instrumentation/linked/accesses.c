/* The functions that -fsanitize=thread calls before each load and store. They are linked into each
 * executable or library, so that the calls are direct. */
#include "../runs.h"

/* It is never written. Every access misses in it. */
static struct open_run no_runs[OPEN_RUNS];
static __thread struct open_run *runs __attribute__((tls_model("initial-exec"))) = no_runs;

#define INLINE __attribute__((always_inline)) static inline
#define LIKELY(condition) __builtin_expect(condition, 1)

__attribute__((noinline)) static void begin_run(void *pointer, size_t len, size_t size, enum run_kind kind, uintptr_t code) {
    struct open_run *table = farside_check_access_v1((uintptr_t)pointer, len, size, kind, code);
    if (table) runs = table;
}

/* Whether a run of elements of `size` bytes has no gaps, and has the bytes already. */
INLINE int holds(const struct open_run *run, void *pointer, size_t len, int32_t size) {
    return run->stride == size && (uintptr_t)pointer >= run->start && (uintptr_t)pointer + len <= run->next;
}

INLINE void record(void *pointer, size_t size, enum run_kind kind, uintptr_t code) {
    struct open_run *run = &runs[run_index(code)];
    if (!LIKELY(run->code == code)) begin_run(pointer, size, size, kind, code);
    else if (LIKELY(run->next == (uintptr_t)pointer)) run->next = (uintptr_t)pointer + run->stride;
    else if (!LIKELY(holds(run, pointer, size, size))) begin_run(pointer, size, size, kind, code);
}

/* For an instruction whose accesses vary in length. Its runs are of single bytes. */
INLINE void record_range(void *pointer, size_t len, enum run_kind kind, uintptr_t code) {
    struct open_run *run = &runs[run_index(code)];
    if (run->code == code && run->stride == 1 && run->next == (uintptr_t)pointer) run->next += len;
    else if (len > 0 && !(run->code == code && holds(run, pointer, len, 1))) begin_run(pointer, len, 0, kind, code);
}

/* A volatile store may set a flag, so the checker hears of it at once, even if it repeats an earlier
 * store. A run of the kind STORE is exempt: its bytes are on the thread's own stack. */
INLINE void record_volatile_store(void *pointer, size_t size, uintptr_t code) {
    const struct open_run *run = &runs[run_index(code)];
    if (run->kind == VOLATILE_STORE && (uintptr_t)pointer != run->next) begin_run(pointer, size, size, VOLATILE_STORE, code);
    else record(pointer, size, VOLATILE_STORE, code);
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

void __tsan_read_range(void *pointer, size_t len) { record_range(pointer, len, LOAD, CALLER); }
void __tsan_write_range(void *pointer, size_t len) { record_range(pointer, len, STORE, CALLER); }
void __tsan_vptr_read(void **pointer) { record(pointer, sizeof *pointer, LOAD, CALLER); }

void __tsan_vptr_update(void **pointer, void *value) {
    if (*pointer != value) record(pointer, sizeof *pointer, STORE, CALLER);
}

/* For strings.c. One call may read and write, and the two need runs of their own. So the load gets an
 * address inside the call instruction, which has the same source line. */
void farside_record_call(const void *pointer, size_t len, enum run_kind kind, uintptr_t code) {
    record_range((void *)pointer, len, kind, kind == STORE ? code : code - 1);
}

void __tsan_init(void) { farside_check_init_v1(); }
void __tsan_acquire(void *object) { farside_check_acquire_v1(object); }
void __tsan_release(void *object) { farside_check_release_v1(object); }

/* The checker keeps no stack traces. The C++ library annotates locks whose atomics it sees anyway. */
#define IGNORED(name) void __tsan_##name(void) {}
IGNORED(func_entry) IGNORED(func_exit)
IGNORED(mutex_create) IGNORED(mutex_destroy) IGNORED(mutex_pre_lock) IGNORED(mutex_post_lock)
IGNORED(mutex_pre_unlock) IGNORED(mutex_post_unlock) IGNORED(mutex_pre_signal) IGNORED(mutex_post_signal)
