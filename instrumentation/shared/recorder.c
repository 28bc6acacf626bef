/* Each thread's runs, and the checkers that get them.
 *
 * Invariant: a thread passes its runs on before it synchronises. So when a checker gets a run, the
 * thread still has the vector clock that it had during those accesses. */
#define _GNU_SOURCE
#include "recorder.h"
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sched.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CLOSED_RUNS = 1024, MAX_LISTENERS = 2, FREE_BITS = 4, FREE_SLOTS = 1 << 18, LONG_FREE = 4096, LONG_FREES = 256 };

/* One thread's runs. The hooks keep a pointer to `open`, so a log is reused only when its thread has gone. */
struct log {
    struct open_run open[OPEN_RUNS];
    /* A flush adds the open runs to these. */
    struct run closed[CLOSED_RUNS + OPEN_RUNS];
    /* The indices of the open runs. */
    uint16_t listed[OPEN_RUNS];
    enum __attribute__((packed)) listing { UNLISTED, LISTED, KEPT } listing[OPEN_RUNS];
    size_t listed_count, closed_count;
    uintptr_t stack, stack_len;
    long thread;
    /* The generation before the accesses in the log. */
    unsigned generation;
    struct log *next_spare;
};

#define THREAD_LOCAL static __thread __attribute__((tls_model("initial-exec")))
THREAD_LOCAL struct log *own_log;
THREAD_LOCAL volatile int ignoring;

int is_checked;
static int is_instrumented;
static struct listener listeners[MAX_LISTENERS];
static atomic_int listener_count, is_threaded;
static _Atomic(struct log *) spare_logs;
static pthread_key_t thread_end_key;

/* It grows whenever a checker asks for it. */
static atomic_uint generation = 1;

/* The frees of the pieces of 16 bytes that hash to each slot. No two blocks from malloc have bytes in the same piece. */
static struct freed {
    /* The latest free: the piece's tag, and the generation in the low half. */
    _Atomic uint64_t latest;
    /* The generation of the last free that a piece with another tag has displaced. */
    atomic_uint displaced;
} freed[FREE_SLOTS];

static uint32_t tag_of(uintptr_t piece) { return piece / FREE_SLOTS; }
/* The arenas of malloc are all aligned alike, so the tag scatters them. */
static struct freed *freed_of(uintptr_t piece) { return &freed[(piece + (tag_of(piece) * 2654435761u >> 8)) % FREE_SLOTS]; }

static int is_since(unsigned moment, unsigned since) { return moment != 0 && (int)(moment - since) >= 0; }

static void raise_to(atomic_uint *moment, unsigned later) {
    for (unsigned old = *moment; later != 0 && !is_since(old, later) && !atomic_compare_exchange_weak(moment, &old, later);) {}
}

/* The latest frees of long ranges, and the generation of the last that has made room for another. */
static struct long_free {
    _Atomic uintptr_t address, len;
    atomic_uint generation;
} long_frees[LONG_FREES];
static atomic_uint long_free_count, forgotten_free;

void begin_ignoring(void) { ignoring++; }
void end_ignoring(void) { ignoring--; }
int is_ignoring(void) { return ignoring > 0; }
int is_heard(void) { return listener_count > 0 && !ignoring; }
void note_second_thread(void) { is_threaded = 1; }
int has_threads(void) { return is_threaded; }

void note_free(uintptr_t address, size_t len) {
    const unsigned now = generation;
    if (len > LONG_FREE) {
        struct long_free *entry = &long_frees[long_free_count++ % LONG_FREES];
        raise_to(&forgotten_free, entry->generation);
        entry->address = address;
        entry->len = len;
        entry->generation = now;
        return;
    }
    for (uintptr_t piece = address >> FREE_BITS; piece << FREE_BITS < address + len; piece++) {
        struct freed *slot = freed_of(piece);
        const uint64_t mine = (uint64_t)tag_of(piece) << 32 | now;
        for (uint64_t old = slot->latest; old != mine;) {
            if (old >> 32 != tag_of(piece)) raise_to(&slot->displaced, old);
            else if (is_since(old, now)) break;
            if (atomic_compare_exchange_weak(&slot->latest, &old, mine)) break;
        }
    }
}

static unsigned next_generation(void) { return ++generation; }
static unsigned generation_of_runs(void) { return own_log ? own_log->generation : generation; }

static int was_freed(uintptr_t address, unsigned since) {
    for (const struct long_free *entry = long_frees; entry < long_frees + LONG_FREES; entry++)
        if (address - entry->address < entry->len && is_since(entry->generation, since)) return 1;
    const struct freed *slot = freed_of(address >> FREE_BITS);
    const uint64_t latest = slot->latest;
    return (latest >> 32 == tag_of(address >> FREE_BITS) && is_since(latest, since)) || is_since(slot->displaced, since) || is_since(forgotten_free, since);
}

static int is_on_stack(const struct log *log, uintptr_t address) { return address - log->stack < log->stack_len; }

static void close_run(struct log *log, const struct open_run *run) {
    if (!run->code || run->next == run->start || run->next == UINTPTR_MAX) return;
    const uintptr_t last = run->next - run->stride, step = abs(run->stride);
    const uintptr_t low = run->stride < 0 ? last : run->start, high = run->stride < 0 ? run->start : last;
    log->closed[log->closed_count++] = (struct run){run->code, low, high - low + run->size, step == run->size ? 0 : step, run->size, run->kind};
}

/* Passes all runs on. Unless the thread `synchronises`, those that are KEPT also stay open. They are
 * volatile accesses, and a loop with two of those would otherwise flush at each. */
static void flush_log(struct log *log, int synchronises) {
    size_t kept = 0;
    for (size_t i = 0; i < log->listed_count; i++) {
        const uint16_t index = log->listed[i];
        struct open_run *run = &log->open[index];
        close_run(log, run);
        if (!synchronises && log->listing[index] == KEPT) log->listed[kept++] = index;
        else run->code = 0, log->listing[index] = UNLISTED;
    }
    log->listed_count = kept;
    for (int i = 0; i < listener_count && log->closed_count > 0; i++)
        listeners[i].take_runs(listeners[i].checker, log->closed, log->closed_count);
    log->closed_count = 0;
    if (is_threaded) log->generation = next_generation();
}

static void flush(void) {
    if (!own_log || ignoring) return;
    ignoring++;
    flush_log(own_log, 1);
    ignoring--;
}

static int send_event(enum event event, uintptr_t address, size_t len, uintptr_t code) {
    int answer = 0;
    ignoring++;
    for (int i = 0; i < listener_count; i++) answer |= listeners[i].take_event(listeners[i].checker, event, address, len, code);
    ignoring--;
    return answer;
}

static void tell_of_word(enum event event, uintptr_t address, size_t len, uintptr_t code) {
    if (!is_heard()) return;
    const int error = errno;
    flush();
    send_event(event, address, len, code);
    errno = error;
}

void tell(enum event event, uintptr_t address) { tell_of_word(event, address, 0, 0); }

void wait_until(const char *routine, int (*is_over)(void *), void *argument) {
    if (listener_count > 0) listeners[0].wait(listeners[0].checker, routine, is_over, argument);
    else while (!is_over(argument)) sched_yield();
}

static void put_spare(struct log *log) {
    log->next_spare = spare_logs;
    while (!atomic_compare_exchange_weak(&spare_logs, &log->next_spare, log)) {}
}

static void on_thread_end(void *value) {
    struct log *log = value;
    /* pthread_join acquires this. */
    tell(RELEASE, pthread_self());
    tell(THREAD_END, 0);
    note_free(log->stack, log->stack_len);
    ignoring++;
    put_spare(log);
}

/* A log whose thread has gone, or a new one. */
static struct log *take_log(void) {
    struct log *found = NULL;
    for (struct log *log = atomic_exchange(&spare_logs, NULL), *next; log; log = next) {
        next = log->next_spare;
        if (!found && syscall(SYS_tgkill, getpid(), log->thread, 0) != 0) found = log;
        else put_spare(log);
    }
    if (found) return found;
    found = mmap(NULL, sizeof *found, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return found == MAP_FAILED ? NULL : found;
}

static struct log *new_log(void) {
    struct log *log = take_log();
    pthread_attr_t attributes;
    if (!log) return NULL;
    log->thread = syscall(SYS_gettid), log->stack_len = 0, log->generation = next_generation();
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *stack;
        pthread_attr_getstack(&attributes, &stack, &log->stack_len);
        pthread_attr_destroy(&attributes);
        log->stack = (uintptr_t)stack;
    }
    pthread_setspecific(thread_end_key, log);
    return log;
}

void start_log(void) {
    if (!own_log) own_log = new_log();
}

static void open_run(struct log *log, struct open_run run, enum listing listing) {
    const size_t index = run_index(run.code);
    if (log->closed_count >= CLOSED_RUNS - 1) flush_log(log, 0);
    close_run(log, &log->open[index]);
    if (log->listing[index] == UNLISTED) log->listed[log->listed_count++] = index;
    log->listing[index] = listing;
    log->open[index] = run;
}

/* Makes `run`, a single element, a part of the run that is `open`, if that can be done. The second element sets the stride. */
static int join_run(struct open_run *open, struct open_run run) {
    const intptr_t stride = run.start - open->start;
    if (open->code != run.code) return 0;
    if (run.start == open->next - open->stride) return 1;
    if (open->next - open->start != run.size || labs(stride) < run.size || labs(stride) > UINT16_MAX) return 0;
    open->stride = stride, open->next = run.start + stride;
    return 1;
}

static void add_access(struct log *log, struct open_run run, int is_range) {
    const int is_stack = is_on_stack(log, run.start);
    if (listener_count == 0) {
        /* This run holds every address, so the instruction does not come here again. */
        run.start = 0, run.next = UINTPTR_MAX, run.kind = LOAD;
        open_run(log, run, LISTED);
    } else if (run.kind == VOLATILE_STORE && is_stack && !is_threaded) {
        run.kind = STORE;
        open_run(log, run, LISTED);
    } else if (run.kind == VOLATILE_STORE) {
        flush_log(log, 0);
        const int is_watched = send_event(FLAG_STORE, run.start, run.size, run.code);
        if (is_stack) run.kind = STORE;
        else run.start = run.next;
        if (is_stack || !is_watched) open_run(log, run, is_stack ? KEPT : LISTED);
    } else if (run.kind == VOLATILE_LOAD) {
        /* The accesses before a poll must not gain from what the poll sees. */
        if (!is_stack) flush_log(log, 0);
        open_run(log, run, KEPT);
    } else if (is_range || !join_run(&log->open[run_index(run.code)], run)) {
        open_run(log, run, LISTED);
    }
}

struct open_run *farside_check_access_v1(uintptr_t address, size_t len, size_t size, enum run_kind kind, uintptr_t code) {
    const uint16_t element = size ? size : 1;
    if (ignoring) return NULL;
    /* The access may be to errno. */
    const int error = errno;
    ignoring++;
    start_log();
    if (own_log) add_access(own_log, (struct open_run){code, address, address + len, element, element, kind}, size == 0);
    ignoring--;
    errno = error;
    return own_log ? own_log->open : NULL;
}

void farside_check_atomic_store_v1(const volatile void *word, size_t len, uintptr_t code) { tell_of_word(ATOMIC_STORE, (uintptr_t)word, len, code); }
void farside_check_atomic_load_v1(const volatile void *word, size_t len, uintptr_t code) { tell_of_word(ATOMIC_LOAD, (uintptr_t)word, len, code); }
void farside_check_release_v1(const volatile void *object) { release(object); }
void farside_check_acquire_v1(const volatile void *object) { acquire(object); }
void farside_check_init_v1(void) { is_instrumented = 1; }

/* Adds a checker, and returns whether the process has instrumented code. */
static int attach(const struct listener *listener) {
    flush();
    if (listener_count < MAX_LISTENERS) listeners[listener_count] = *listener, listener_count++;
    return is_instrumented;
}

/* What the engine calls. */
EXPORTED const struct {
    int (*attach)(const struct listener *);
    void (*flush)(void), (*begin_ignoring)(void), (*end_ignoring)(void);
    int (*has_threads)(void);
    unsigned (*next_generation)(void), (*generation_of_runs)(void);
    int (*was_freed)(uintptr_t address, unsigned since);
} farside_check_recorder_v1 = {attach, flush, begin_ignoring, end_ignoring, has_threads, next_generation, generation_of_runs, was_freed};

static void in_child(void) { listener_count = 0; }

__attribute__((constructor)) static void on_load(void) {
    const char *value = getenv("FARSIDE_CHECK"), *blank = " \t\r\n";
    const char *word = value ? value + strspn(value, blank) : "";
    /* The engine refuses a value that it does not know. */
    is_checked = *word && !strchr("0nNfF", *word) && strncasecmp(word, "off", 3);
    pthread_key_create(&thread_end_key, on_thread_end);
    pthread_atfork(NULL, NULL, in_child);
}
