/* Sums every PE's row by passing the rows around a ring, as a plan that runs while the PE is free to compute. */
#include <shmemx.h>
#include <stdio.h>

enum { N = 512, LAPS = 100 };
static long row[N], inbox[N], total[N];
static uint64_t arrived, credits;

int main(void) {
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes();
    const int next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    for (int i = 0; i < N; i++) row[i] = me + 1;

    shmemx_plan_t plan;
    shmemx_plan_create(SHMEM_TEAM_WORLD, &plan);
    /* Run k sends once the next PE has emptied its inbox k times. */
    shmemx_plan_wait(plan, &credits, 0, 1);
    shmemx_plan_long_put_signal(plan, inbox, row, N, &arrived, 1, SHMEM_SIGNAL_ADD, next);
    /* It adds the row that arrives, and keeps that row to send in the next run. */
    shmemx_plan_wait(plan, &arrived, 1, 1);
    shmemx_plan_long_sum_reduce_local(plan, total, inbox, N);
    shmemx_plan_long_get(plan, row, inbox, N, me);
    /* The inbox is free, so the previous PE gets a credit. */
    shmemx_plan_signal(plan, &credits, 1, SHMEM_SIGNAL_ADD, previous);

    shmem_req_h request;
    shmemx_plan_start(plan, LAPS * pes, &request);
    /* The PE could compute here. */
    int failed = shmem_req_wait(&request) != 0;
    shmemx_plan_destroy(plan);

    for (int i = 0; i < N; i++) failed |= total[i] != LAPS * pes * (pes + 1L) / 2;
    printf("PE %d has the sum %ld\n", me, total[0]);
    shmem_finalize();
    return failed;
}
