/* The recorder: it passes a program's accesses and its synchronisation on to the checkers of the
 * process. The engine's os/instrumentation.rs has the other side of these declarations. */
#ifndef FARSIDE_RECORDER_H
#define FARSIDE_RECORDER_H

#include "../runs.h"

enum event {
    /* Between the threads of this process. The address names the object. */
    RELEASE, ACQUIRE,
    /* Between all processes. The address is an `enum channel`. */
    SEND, RECEIVE,
    /* On the bytes at the address. For a volatile store the checker returns whether it wants to hear at once of the stores to the bytes that follow. */
    ATOMIC_STORE, ATOMIC_LOAD, FLAG_STORE,
    THREAD_END,
};

/* A run that has been closed. Its elements lie within `len` bytes, and `stride` is 0 if they have no gaps. */
struct run {
    uintptr_t code, start, len;
    uint16_t stride, size;
    uint32_t kind;
};

/* A checker. */
struct listener {
    void *checker;
    void (*take_runs)(void *checker, const struct run *runs, size_t count);
    int (*take_event)(void *checker, enum event event, uintptr_t address, size_t len, uintptr_t code);
    /* Waits as the library does until `is_over` returns true, so that the wait shows in a deadlock. */
    void (*wait)(void *checker, const char *routine, int (*is_over)(void *), void *argument);
};

/* Whether FARSIDE_CHECK is on. It never changes, so all threads and all ranks agree on it. */
extern int is_checked;

/* Whether the checkers are to hear what this thread is doing. They are not while it is inside Farside or MPI. */
int is_heard(void);
int is_ignoring(void);
void begin_ignoring(void);
void end_ignoring(void);

/* Passes the thread's runs on, and then the event. */
void tell(enum event event, uintptr_t address);
void wait_until(const char *routine, int (*is_over)(void *), void *argument);

static inline void release(const volatile void *object) { tell(RELEASE, (uintptr_t)object); }
static inline void acquire(const volatile void *object) { tell(ACQUIRE, (uintptr_t)object); }

/* Gives the thread a log, unless it has one. The thread's end is then noticed. */
void start_log(void);

/* From now on, memory that one thread frees may go to another. */
void note_second_thread(void);
int has_threads(void);
void note_free(uintptr_t address, size_t len);

#endif
