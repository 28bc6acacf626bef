/* How OpenMP's threads synchronise in a program that GCC has compiled. libgomp uses futexes of its own
 * and has no interface for tools, so this wraps the functions that the compiler calls. */
#define _GNU_SOURCE
#include "next.h"
#include <stdalign.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

typedef void body_t(void *);
typedef void copy_t(void *, void *);

/* One parallel region. Only the addresses of the `char`s matter. */
struct team {
    /* With task reductions, libgomp reads this word of a region's data. */
    void *reductions;
    body_t *body;
    void *data;
    char fork, join, barrier, ordered, task_start, task_end;
};

static struct team no_team;
static __thread struct team *team __attribute__((tls_model("initial-exec"))) = &no_team;

static void run_region(void *pointer) {
    struct team *outer = team;
    team = pointer;
    acquire(&team->fork);
    team->body(team->data);
    release(&team->join);
    team = outer;
}

/* The arguments after the first two are all integers, so the longest list serves for every form. */
#define PARALLEL(name, has_reductions) \
    EXPORTED unsigned name(body_t *body, void *data, long a, long b, long c, long d, long e, long f) { \
        struct team region = {.reductions = has_reductions ? *(void **)data : NULL, .body = body, .data = data}; \
        release(&region.fork); \
        const unsigned threads = NEXT(name)(run_region, &region, a, b, c, d, e, f); \
        acquire(&region.join), acquire(&region.task_end); \
        return threads; \
    }

PARALLEL(GOMP_parallel, 0) PARALLEL(GOMP_parallel_reductions, 1) PARALLEL(GOMP_parallel_sections, 0)
PARALLEL(GOMP_parallel_loop_static, 0) PARALLEL(GOMP_parallel_loop_dynamic, 0) PARALLEL(GOMP_parallel_loop_guided, 0)
PARALLEL(GOMP_parallel_loop_runtime, 0) PARALLEL(GOMP_parallel_loop_nonmonotonic_dynamic, 0)
PARALLEL(GOMP_parallel_loop_nonmonotonic_guided, 0) PARALLEL(GOMP_parallel_loop_nonmonotonic_runtime, 0)
PARALLEL(GOMP_parallel_loop_maybe_nonmonotonic_runtime, 0)

static void pass_barrier(void) { acquire(&team->barrier), acquire(&team->task_end); }

/* The second barrier keeps a fast thread's next release from reaching a slow thread's acquire. */
#define BARRIER(name) \
    EXPORTED void name(void) { \
        release(&team->barrier), NEXT(name)(), pass_barrier(); \
        if (is_checked) NEXT_OF(__typeof__(name), "GOMP_barrier", NULL)(); \
    }

BARRIER(GOMP_barrier) BARRIER(GOMP_loop_end) BARRIER(GOMP_sections_end)

/* A function with at most one argument, between two statements. */
#define AROUND(name, before, after) \
    EXPORTED uintptr_t name(void *argument) { \
        before; \
        const uintptr_t result = NEXT_OF(__typeof__(name), #name, "OMP_3.0")(argument); \
        after; \
        return result; \
    }

#define JOINS(name) AROUND(name, release(&team->barrier), pass_barrier())
JOINS(GOMP_barrier_cancel) JOINS(GOMP_loop_end_cancel) JOINS(GOMP_sections_end_cancel)
JOINS(GOMP_single_copy_start) JOINS(GOMP_single_copy_end) JOINS(GOMP_workshare_task_reduction_unregister)

#define LOCK(lock, unlock, object) AROUND(lock, , acquire(object)) AROUND(unlock, release(object), )
static char critical, atomic;
LOCK(GOMP_critical_start, GOMP_critical_end, &critical)
LOCK(GOMP_critical_name_start, GOMP_critical_name_end, argument)
LOCK(GOMP_atomic_start, GOMP_atomic_end, &atomic)
LOCK(GOMP_ordered_start, GOMP_ordered_end, &team->ordered)

/* Fortran's names end in an underscore. */
#define LOCK_ROUTINES(kind) \
    LOCK(omp_set_##kind, omp_unset_##kind, argument) AROUND(omp_test_##kind, , if ((int)result) acquire(argument))
LOCK_ROUTINES(lock) LOCK_ROUTINES(nest_lock) LOCK_ROUTINES(lock_) LOCK_ROUTINES(nest_lock_)

/* A wait has an argument for each loop of the nest. */
#define DOACROSS(post, wait) \
    AROUND(post, release(&team->ordered), ) \
    EXPORTED void wait(long a, long b, long c, long d, long e, long f, long g, long h) { \
        NEXT(wait)(a, b, c, d, e, f, g, h), acquire(&team->ordered); \
    }
DOACROSS(GOMP_doacross_post, GOMP_doacross_wait) DOACROSS(GOMP_doacross_ull_post, GOMP_doacross_ull_wait)

/* Sections that one thread runs in turn cannot race. So the first times that a thread asks for another
 * section, it leaves that to the rest of its team for a moment. */
static void leave_section_to_others(void) {
    static _Atomic int pauses;
    if (is_heard() && pauses < 32 && ++pauses) usleep(10000);
}

AROUND(GOMP_sections_next, leave_section_to_others(), )

/* A wait for some of a team's tasks counts as a wait for all that have ended. */
AROUND(GOMP_taskwait, , acquire(&team->task_end))
AROUND(GOMP_taskwait_depend, , acquire(&team->task_end))
AROUND(GOMP_taskgroup_end, , acquire(&team->task_end))

/* What libgomp gets as a task's data. The program's data follows at `skip`. */
struct task {
    /* libgomp finds or stores a loop's bounds, its reductions and a task's event in the first words of the data. */
    char head[3 * sizeof(long)];
    size_t len, skip;
    body_t *body;
    copy_t *copy;
    void *data;
    struct team *team;
    bool is_loop, has_event, has_dependences;
};

enum { DEPEND = 1 << 3, NOGROUP = 1 << 11, DETACH = 1 << 13 };

static void copy_task(void *to, void *from) {
    const struct task *task = memcpy(to, from, sizeof *task);
    if (task->has_event) memcpy(task->data, task->head, sizeof(void *));
    if (task->copy) task->copy((char *)to + task->skip, task->data);
    else if (task->len > 0) memcpy((char *)to + task->skip, task->data, task->len);
    release(&task->team->task_start);
}

/* A thread may run a task in the barrier that ends its region, so the task carries its team. */
static void run_task(void *pointer) {
    const struct task *task = pointer;
    struct team *outer = team;
    team = task->team;
    if (task->is_loop) memcpy((char *)pointer + task->skip, task->head, 2 * sizeof(long));
    acquire(&team->task_start);
    if (task->has_dependences) acquire(&team->task_end);
    task->body((char *)pointer + task->skip);
    release(&team->task_end);
    team = outer;
}

static struct task wrap_task(body_t *body, void *data, copy_t *copy, size_t len, long *align) {
    if (*align < (long)alignof(struct task)) *align = alignof(struct task);
    struct task task = {.len = len, .skip = (sizeof task + *align - 1) / *align * *align, .body = body, .copy = copy, .data = data, .team = team};
    if (data) memcpy(task.head, data, len < sizeof task.head ? len : sizeof task.head);
    return task;
}

EXPORTED void GOMP_task(body_t *body, void *data, copy_t *copy, long len, long align, bool is_deferred, unsigned flags,
                        void **dependences, int priority, void *event) {
    struct task task = wrap_task(body, data, copy, len, &align);
    task.has_event = flags & DETACH && data, task.has_dependences = flags & DEPEND;
    NEXT(GOMP_task)(run_task, &task, copy_task, task.skip + len, align, is_deferred, flags, dependences, priority, event);
}

#define TASKLOOP(name) \
    EXPORTED void name(body_t *body, void *data, copy_t *copy, long len, long align, unsigned flags, long tasks, int priority, \
                       long start, long end, long step) { \
        struct task task = wrap_task(body, data, copy, len, &align); \
        task.is_loop = true; \
        NEXT(name)(run_task, &task, copy_task, task.skip + len, align, flags, tasks, priority, start, end, step); \
        if (!(flags & NOGROUP)) acquire(&team->task_end); \
    }

TASKLOOP(GOMP_taskloop) TASKLOOP(GOMP_taskloop_ull)

AROUND(omp_fulfill_event, release(&team->task_end), )
