/* Plans. */
#include "check.h"
#include <shmemx.h>
#include <unistd.h>

#define OK(call) CHECK((call) == 0)

static shmemx_plan_t new_plan(shmem_team_t team) {
    shmemx_plan_t plan;
    OK(shmemx_plan_create(team, &plan));
    return plan;
}

static void run_once(shmemx_plan_t plan) {
    shmem_req_h request;
    OK(shmemx_plan_start(plan, 1, &request));
    OK(shmem_req_wait(&request));
    shmemx_plan_destroy(plan);
}

/* A token goes round the ring, from plan to plan, while every owner sleeps outside the library. */
static void plans_form_a_graph_that_runs_without_its_owners(void) {
    enum { LAPS = 20 };
    static uint64_t arrived;
    static long token[1000], one[1000];
    for (int i = 0; i < 1000; i++) one[i] = 1;
    shmem_barrier_all();
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_wait(plan, &arrived, me > 0, 1));
    OK(shmemx_plan_sum_reduce_local(plan, token, one, 1000));
    OK(shmemx_plan_putmem_signal(plan, token, token, sizeof token, &arrived, 1, SHMEM_SIGNAL_ADD, next));
    shmem_req_h requests[2];
    /* Runs are counted over the plan's life, not from each start. */
    OK(shmemx_plan_start(plan, LAPS - 5, &requests[0]));
    OK(shmemx_plan_start(plan, 5, &requests[1]));
    while (*(volatile uint64_t *)&arrived < LAPS) usleep(200);
    CHECK(me > 0 || (token[0] == LAPS * pes && token[999] == LAPS * pes));
    OK(shmemx_req_wait_all(requests, 2));
    shmemx_plan_destroy(plan);
}

/* The owner triggers each run, and the plan reads its private buffer only then. */
static void steps_wait_and_read_their_buffers_late(void) {
    static uint64_t go, done;
    static int box, twin;
    int sent = 0, fetched = 0, watched = shmem_team_n_pes(SHMEM_TEAM_SHARED) == pes ? next : me;
    twin = me;
    shmem_team_t backwards;
    OK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards));
    shmemx_plan_t plan = new_plan(backwards);
    OK(shmemx_plan_wait(plan, shmem_ptr(&go, watched), 10, 5));
    OK(shmemx_plan_getmem(plan, &fetched, &twin, sizeof twin, pes - 1 - previous));
    OK(shmemx_plan_put(plan, &box, &sent, 1, pes - 1 - next));
    OK(shmemx_plan_fence(plan));
    OK(shmemx_plan_signal(plan, &done, 1, SHMEM_SIGNAL_ADD, pes - 1 - next));
    OK(shmemx_plan_quiet(plan));
    shmem_team_destroy(backwards);
    for (int run = 0; run < 30; run++) {
        shmem_req_h request;
        OK(shmemx_plan_start(plan, 1, &request));
        shmem_signal_set(&go, 9 + 5 * run, watched);
        CHECK(shmem_req_test(&request) == SHMEMX_PENDING && done == (uint64_t)run);
        shmem_barrier_all();
        sent = 100 * run + me;
        shmem_signal_add(&go, 1, watched);
        shmem_signal_wait_until(&done, SHMEM_CMP_EQ, run + 1);
        CHECK(box == 100 * run + previous && shmem_req_wait(&request) == 0 && fetched == previous);
    }
    shmemx_plan_destroy(plan);
}

static void atomic_steps(void) {
#define X(name, type) { \
    static type word; \
    type old[6]; \
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD); \
    OK(shmemx_plan_##name##_atomic_set(plan, &word, (type)-3, next) || shmemx_plan_fence(plan)); \
    OK(shmemx_plan_atomic_inc(plan, &word, next)); \
    OK(shmemx_plan_atomic_add(plan, &word, 10, next) || shmemx_plan_fence(plan)); \
    OK(shmemx_plan_atomic_fetch_inc(plan, &old[0], &word, next)); \
    OK(shmemx_plan_atomic_fetch_add(plan, &old[1], &word, (type)-10, next)); \
    OK(shmemx_plan_atomic_compare_swap(plan, &old[2], &word, 0, 5, next)); \
    OK(shmemx_plan_atomic_compare_swap(plan, &old[3], &word, (type)-1, 6, next)); \
    OK(shmemx_plan_atomic_swap(plan, &old[4], &word, 7, next)); \
    OK(shmemx_plan_atomic_fetch(plan, &old[5], &word, next)); \
    run_once(plan); \
    CHECK(!memcmp(old, (type[]){8, 9, -1, -1, 6, 7}, sizeof old)); \
}
    AMO_TYPES(X)
    static uint32_t bits;
    static float real;
    static long count;
    uint32_t old_bits;
    float old_real;
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_atomic_or(plan, &bits, 0xff, next) || shmemx_plan_fence(plan));
    OK(shmemx_plan_atomic_and(plan, &bits, 0x3c, next) || shmemx_plan_fence(plan));
    OK(shmemx_plan_atomic_xor(plan, &bits, 0x0f, next) || shmemx_plan_atomic_set(plan, &real, 1.5f, next));
    OK(shmemx_plan_fence(plan) || shmemx_plan_atomic_fetch_or(plan, &old_bits, &bits, 0, next));
    OK(shmemx_plan_atomic_swap(plan, &old_real, &real, 2, next));
    run_once(plan);
    CHECK(old_bits == 0x33 && old_real == 1.5f);

    /* A plan's atomics and the program's agree. */
    shmem_req_h request;
    plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_atomic_inc(plan, &count, 0) || shmemx_plan_start(plan, 50000, &request));
    for (int i = 0; i < 50000; i++) shmem_atomic_inc(&count, 0);
    OK(shmem_req_wait(&request));
    shmem_barrier_all();
    CHECK(shmem_g(&count, 0) == 100000 * pes);
    shmemx_plan_destroy(plan);
}

static void strided_steps(void) {
    static short far[12];
    short near[6] = {1, 2, 3, 4, 5, 6}, back[8] = {0};
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_iput(plan, far, near + 5, 2, -1, 3, next));
    OK(shmemx_plan_ibput16(plan, far + 6, near, 3, 2, 2, 2, next));
    OK(shmemx_plan_quiet(plan));
    OK(shmemx_plan_iget(plan, back, far, 1, 2, 3, next));
    OK(shmemx_plan_short_ibget(plan, back + 3, far + 6, 2, 3, 2, 2, next));
    run_once(plan);
    CHECK(!memcmp(back, (short[]){6, 5, 4, 1, 2, 3, 4, 0}, sizeof back));
}

/* Two plans fire in a different order on each PE, with the team's own calls in between. */
static void collective_steps(void) {
    static uint64_t go[2];
    static long in[2][600], sum[2][600], all[2][64], scan[2], first[2];
    shmemx_plan_t plans[2];
    shmem_req_h requests[3];
    for (int p = 0; p < 2; p++) {
        plans[p] = new_plan(SHMEM_TEAM_WORLD);
        OK(shmemx_plan_wait(plans[p], &go[p], 1, 1) || shmemx_plan_sync(plans[p]));
        OK(shmemx_plan_sum_reduce(plans[p], sum[p], in[p], 600) || shmemx_plan_sum_exscan(plans[p], &scan[p], in[p], 1));
        OK(shmemx_plan_broadcast(plans[p], &first[p], in[p], 1, pes - 1) || shmemx_plan_barrier(plans[p]));
        OK(p ? shmemx_plan_collect(plans[p], all[p], in[p], 1) : shmemx_plan_alltoall(plans[p], all[p], in[p], 1));
    }
    for (long run = 1; run <= 20; run++) {
        for (int p = 0; p < 2; p++) OK(shmemx_plan_start(plans[p], 1, &requests[p]));
        for (int k = 0, p = me % 2; k < 2; k++, p = !p) {
            for (int i = 0; i < 600; i++) in[p][i] = run * (p + 1) + me;
            shmem_signal_add(&go[p], 1, me);
            if (p == 0) OK(shmem_team_sync_nb(SHMEM_TEAM_WORLD, &requests[2]));
        }
        OK(shmemx_req_wait_all(requests, 3));
        for (int p = 0; p < 2; p++) {
            const long base = run * (p + 1);
            CHECK(sum[p][599] == base * pes + pes * (pes - 1) / 2 && scan[p] == base * me + me * (me - 1) / 2);
            CHECK(first[p] == base + pes - 1 && all[p][next] == base + next);
        }
    }
    for (int p = 0; p < 2; p++) shmemx_plan_destroy(plans[p]);

    /* A plan with a collective takes a team slot, which must be released with no collective call. */
    for (int i = 0; i < (pes <= 3 ? 1100 : 10); i++) {
        shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
        OK(shmemx_plan_sync(plan));
        run_once(plan);
    }
}

static void cancelling_and_destroying(void) {
    static uint64_t go, runs, spins;
    shmem_req_h requests[2];
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_start(plan, SIZE_MAX, &requests[0]) || shmem_req_wait(&requests[0]));
    shmemx_plan_destroy(plan);

    plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_wait(plan, &go, 1, 1) || shmemx_plan_signal(plan, &runs, 1, SHMEM_SIGNAL_ADD, me));
    OK(shmemx_plan_start(plan, 0, &requests[0]) || shmem_req_test(&requests[0]));
    OK(shmemx_plan_start(plan, 1, &requests[0]) || shmemx_plan_start(plan, 1, &requests[1]));
    CHECK(shmemx_plan_fence(plan) != 0);
    OK(shmemx_plan_cancel(plan));
    CHECK(shmem_req_test(&requests[0]) == SHMEMX_ERR_CANCELLED && requests[0] == SHMEM_REQ_INVALID);

    /* A run that was never triggered does not count, so the next still waits for 1. */
    shmem_signal_set(&go, 1, me);
    OK(shmemx_plan_start(plan, 1, &requests[0]) || shmem_req_wait(&requests[0]));
    CHECK(runs == 1 && shmem_req_wait(&requests[1]) == SHMEMX_ERR_CANCELLED);
    OK(shmemx_plan_start(plan, 1, &requests[0]));
    shmemx_plan_destroy(plan);
    shmem_signal_set(&go, 2, me), shmem_quiet();
    CHECK(shmem_req_wait(&requests[0]) == SHMEMX_ERR_CANCELLED && runs == 1);

    /* Cancels between successes leave nothing behind. */
    plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_wait(plan, &go, 1, 0));
    const long before = resident_kib();
    for (int i = 0; i < 40000; i++) {
        shmem_signal_set(&go, i % 2, me);
        shmem_quiet();
        OK(shmemx_plan_start(plan, 1, &requests[0]) || (i % 2 == 0 && shmemx_plan_cancel(plan)));
        CHECK(shmem_req_wait(&requests[0]) == (i % 2 ? 0 : SHMEMX_ERR_CANCELLED));
    }
    CHECK(resident_kib() < before + 512);
    shmemx_plan_destroy(plan);

    /* A plan that never waits can be stopped too, and then does nothing more. */
    plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_signal(plan, &spins, 1, SHMEM_SIGNAL_ADD, me) || shmemx_plan_start(plan, SIZE_MAX, NULL));
    shmem_signal_wait_until(&spins, SHMEM_CMP_GT, 10000);
    shmemx_plan_destroy(plan);
    const uint64_t seen = shmem_signal_fetch(&spins);
    usleep(5000);
    CHECK(shmem_signal_fetch(&spins) == seen);
    shmemx_plan_destroy(SHMEMX_PLAN_INVALID);
}

/* PE 0 destroys its plan untriggered, which releases the PEs that are in the collective. */
static void a_failure_shows_in_the_request(void) {
    static uint64_t go;
    shmem_req_h request;
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_wait(plan, &go, me == 0, 0) || shmemx_plan_barrier(plan) || shmemx_plan_start(plan, 1, &request));
    if (me == 0) shmemx_plan_destroy(plan);
    CHECK(shmem_req_wait(&request) == (me == 0 ? SHMEMX_ERR_CANCELLED : SHMEMX_ERR_FAILED));
    if (me != 0) shmemx_plan_destroy(plan);
}

static void a_refused_step_changes_nothing(void) {
    static uint64_t words[2];
    uint64_t on_stack = 1;
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD), none;
    CHECK(shmemx_plan_putmem(plan, words, &on_stack, 8, pes) && shmemx_plan_putmem(plan, &on_stack, words, 8, 0));
    CHECK(shmemx_plan_putmem(plan, words, NULL, 8, 0) && shmemx_plan_getmem(plan, words, words, SIZE_MAX, 0));
    CHECK(shmemx_plan_wait(plan, &on_stack, 0, 0) && shmemx_plan_signal(plan, words, 1, 9, 0));
    CHECK(shmemx_plan_putmem_signal(plan, words, &on_stack, 8, (uint64_t *)((char *)words + 1), 1, SHMEM_SIGNAL_SET, 0));
    run_once(plan);
    shmem_barrier_all();
    CHECK(words[0] == 0 && shmemx_plan_create(SHMEM_TEAM_INVALID, &none) && none == SHMEMX_PLAN_INVALID);
    CHECK(shmemx_plan_fence(none) && shmemx_plan_start(none, 1, NULL));
}

/* PE 0's plan must outlast its call of finalize, because the last PE is still counting on it. */
static void finalize_cancels_plans_once_every_pe_has_called_it(void) {
    static uint64_t ask, answer;
    shmemx_plan_t plan = new_plan(SHMEM_TEAM_WORLD);
    OK(shmemx_plan_wait(plan, &ask, 1, 1) || shmemx_plan_signal(plan, &answer, 1, SHMEM_SIGNAL_ADD, pes - 1));
    OK(shmemx_plan_start(plan, SIZE_MAX, NULL));
    if (me == pes - 1) {
        usleep(20000);
        shmem_signal_add(&ask, 1, 0);
        shmem_signal_wait_until(&answer, SHMEM_CMP_EQ, 1);
    }
    shmem_finalize();
    start();
    shmem_signal_add(&ask, 1, me);
    usleep(5000);
    shmem_barrier_all();
    CHECK(answer == (me == pes - 1));
}

int main(void) {
    start();
    plans_form_a_graph_that_runs_without_its_owners();
    steps_wait_and_read_their_buffers_late();
    atomic_steps();
    strided_steps();
    collective_steps();
    cancelling_and_destroying();
    a_failure_shows_in_the_request();
    a_refused_step_changes_nothing();
    finalize_cancels_plans_once_every_pe_has_called_it();
    return finish();
}
