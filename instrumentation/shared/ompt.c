/* How OpenMP's threads synchronise in a program that Clang has compiled. Its runtime reports that through
 * OMPT, the tool interface of OpenMP 5, whose few declarations that are needed here follow. */
#include "recorder.h"
#include <sched.h>
#include <stdatomic.h>

typedef union { uint64_t value; void *pointer; } ompt_data_t;
typedef void ompt_function_t(void);
typedef ompt_function_t *ompt_lookup_t(const char *name);
typedef struct {
    int (*initialize)(ompt_lookup_t *lookup, int device, ompt_data_t *data);
    void (*finalize)(ompt_data_t *data);
    ompt_data_t data;
} ompt_tool_t;

enum { PARALLEL_BEGIN = 3, PARALLEL_END = 4, TASK_CREATE = 5, TASK_SCHEDULE = 6, IMPLICIT_TASK = 7, MUTEX_RELEASED = 17,
       SYNC_REGION = 23, MUTEX_ACQUIRED = 27 };
enum { BEGIN = 1 };
enum { TASKWAIT = 5, TASKGROUP = 6, REDUCTION = 7 };

/* A task's data holds the number of its team. An implicit task's also holds the parity of its next
 * barrier, so that a fast thread's next release does not reach a slow thread's acquire. */
enum { PARITY = 1, HAS_DEPENDENCES = 2, TEAM = 8 };
enum object { BARRIER, ODD_BARRIER, FORK, TASK_START, TASK_END };

/* No address has the top bit. */
static void *object_of(const ompt_data_t *data, enum object object) { return (void *)(data->value / TEAM * TEAM + object + (1ul << 63)); }

static void on_parallel_begin(ompt_data_t *task, const void *frame, ompt_data_t *region) {
    static _Atomic uint64_t teams;
    (void)task, (void)frame;
    region->value = ++teams * TEAM;
    release(object_of(region, FORK));
}

static void on_parallel_end(ompt_data_t *region) {
    acquire(object_of(region, BARRIER)), acquire(object_of(region, ODD_BARRIER)), acquire(object_of(region, TASK_END));
}

static void on_implicit_task(int end, ompt_data_t *region, ompt_data_t *task) {
    if (end != BEGIN) return;
    task->value = region ? region->value : 0;
    acquire(object_of(task, FORK));
}

static void on_sync_region(int kind, int end, ompt_data_t *region, ompt_data_t *task) {
    const int is_barrier = kind != TASKWAIT && kind != TASKGROUP && kind != REDUCTION;
    void *barrier = object_of(task, task->value & PARITY ? ODD_BARRIER : BARRIER);
    (void)region;
    if (is_barrier && end == BEGIN) release(barrier);
    if (is_barrier && end != BEGIN) acquire(barrier), task->value ^= PARITY;
    if (end != BEGIN) acquire(object_of(task, TASK_END));
}

static void on_task_create(ompt_data_t *parent, const void *frame, ompt_data_t *task, int flags, int has_dependences) {
    (void)frame, (void)flags;
    task->value = (parent ? parent->value / TEAM * TEAM : 0) | (has_dependences ? HAS_DEPENDENCES : 0);
    release(object_of(task, TASK_START));
}

static void on_task_schedule(ompt_data_t *before, int status, ompt_data_t *next) {
    enum { YIELD = 2, SWITCH = 7, TASKWAIT_COMPLETE = 8 };
    if (status == TASKWAIT_COMPLETE) acquire(object_of(before, TASK_END));
    else if (status != YIELD && status != SWITCH) release(object_of(before, TASK_END));
    else if (next) acquire(object_of(next, TASK_START));
    if (next && next->value & HAS_DEPENDENCES) acquire(object_of(next, TASK_END));
}

/* The runtime tells of a release only after another thread may have acquired the lock. So the next
 * holder waits here until the last one has got through `on_mutex_released`. */
struct mutex {
    _Atomic uint64_t id;
    _Atomic int is_held;
};

static _Atomic int *holder_of(uint64_t id) {
    enum { MUTEXES = 1 << 16 };
    static struct mutex all[MUTEXES];
    for (uint64_t probe = 0; probe < 64; probe++) {
        struct mutex *mutex = &all[(id / 4 + probe) % MUTEXES];
        uint64_t owner = 0;
        if (atomic_compare_exchange_strong(&mutex->id, &owner, id) || owner == id) return &mutex->is_held;
    }
    return NULL;
}

static void on_mutex_acquired(int kind, uint64_t id) {
    _Atomic int *is_held = holder_of(id);
    (void)kind;
    while (is_held && atomic_exchange(is_held, 1)) sched_yield();
    acquire((void *)id);
}

static void on_mutex_released(int kind, uint64_t id) {
    _Atomic int *is_held = holder_of(id);
    (void)kind;
    release((void *)id);
    if (is_held) *is_held = 0;
}

static int initialize(ompt_lookup_t *lookup, int device, ompt_data_t *data) {
    int (*set)(int, ompt_function_t *) = (int (*)(int, ompt_function_t *))lookup("ompt_set_callback");
    (void)device, (void)data;
#define SET(event, function) set(event, (ompt_function_t *)function)
    SET(PARALLEL_BEGIN, on_parallel_begin), SET(PARALLEL_END, on_parallel_end), SET(IMPLICIT_TASK, on_implicit_task);
    SET(SYNC_REGION, on_sync_region), SET(TASK_CREATE, on_task_create), SET(TASK_SCHEDULE, on_task_schedule);
    SET(MUTEX_ACQUIRED, on_mutex_acquired), SET(MUTEX_RELEASED, on_mutex_released);
    return 1;
}

static void finalize(ompt_data_t *data) { (void)data; }

EXPORTED ompt_tool_t *ompt_start_tool(void) {
    static ompt_tool_t tool = {initialize, finalize, {0}};
    return is_checked ? &tool : NULL;
}
