/* Teams and contexts. */
#include "check.h"
#include <shmemx.h>

static int sum_of(shmem_team_t team, int value) {
    static int word;
    word = value;
    CHECK(shmem_int_sum_reduce(team, &word, &word, 1) == 0);
    return word;
}

/* Random splits of splits, against a list of the members. */
static void split_randomly(shmem_team_t parent, const int *members, int size, int depth) {
    int start = draw(size), stride = (int)draw(7) - 3;
    int most = stride > 0 ? (size - 1 - start) / stride + 1 : stride < 0 ? start / -stride + 1 : 1;
    int count = draw(2) ? most : (int)draw(most) + 1, list[count], rank = -1, total = 0;
    for (int i = 0; i < count; i++) {
        total += list[i] = members[start + i * stride];
        if (list[i] == me) rank = i;
    }
    shmem_team_t team;
    int result = shmem_team_split_strided(parent, start, stride, count, NULL, 0, &team);
    CHECK((result == 0) == (parent != SHMEM_TEAM_INVALID) && (team == SHMEM_TEAM_INVALID) == (rank < 0));
    CHECK(shmem_team_my_pe(team) == rank && shmem_team_n_pes(team) == (rank < 0 ? -1 : count));
    if (depth > 0) split_randomly(team, list, count, depth - 1);
    if (rank >= 0) {
        static int anchor;
        for (int i = 0; i < count; i++) {
            CHECK(shmem_team_translate_pe(team, i, SHMEM_TEAM_WORLD) == list[i]);
            CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, list[i], team) == i);
            CHECK(shmem_team_ptr(team, &anchor, i) == shmem_ptr(&anchor, list[i]));
        }
        CHECK(shmem_team_translate_pe(team, count, SHMEM_TEAM_WORLD) == -1 && sum_of(team, me) == total);
    }
    shmem_team_destroy(team);
}

static void grids(void) {
    for (int xrange = 1; xrange <= pes + 1; xrange++) {
        shmem_team_t row, column;
        shmem_team_config_t config = {3}, got = {-1};
        CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, xrange, &config, SHMEM_TEAM_NUM_CONTEXTS, &row, NULL, 0, &column));
        int width = xrange < pes ? xrange : pes, x = me % width, y = me / width;
        CHECK(shmem_team_my_pe(row) == x && shmem_team_my_pe(column) == y);
        CHECK(sum_of(row, 1) == (pes - y * width < width ? pes - y * width : width));
        CHECK(sum_of(column, 1) == (pes - x + width - 1) / width);
        CHECK(!shmem_team_get_config(row, SHMEM_TEAM_NUM_CONTEXTS, &got) && got.num_contexts == 3);
        CHECK(!shmem_team_get_config(column, SHMEM_TEAM_NUM_CONTEXTS, &got) && got.num_contexts == 0);
        shmem_team_destroy(row), shmem_team_destroy(column);
    }
}

static void refusals(void) {
    shmem_team_t team = SHMEM_TEAM_WORLD, other = SHMEM_TEAM_WORLD;
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    const int bad[][3] = {{-1, 1, 1}, {pes, 1, 1}, {0, 1, pes + 1}, {0, 0, 2}, {0, -1, 2}, {0, 1, 0}};
    for (int i = 0; i < 6; i++) {
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, bad[i][0], bad[i][1], bad[i][2], NULL, 0, &team));
        CHECK(team == SHMEM_TEAM_INVALID);
    }
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 0, NULL, 0, &team, NULL, 0, &other) && other == SHMEM_TEAM_INVALID);
    CHECK(shmem_team_get_config(SHMEM_TEAM_INVALID, 0, NULL) && !shmem_team_ptr(SHMEM_TEAM_INVALID, &me, 0));
    CHECK(shmem_team_create_ctx(SHMEM_TEAM_INVALID, 0, &ctx) && ctx == SHMEM_CTX_INVALID);
    CHECK(shmem_ctx_get_team(ctx, &team) && team == SHMEM_TEAM_INVALID);
    shmem_ctx_fence(ctx), shmem_ctx_quiet(ctx), shmem_ctx_pe_quiet(ctx, &me, 1), shmem_ctx_local_complete(ctx);
    shmem_ctx_session_start(ctx, 0, NULL, 0), shmem_ctx_session_stop(ctx), shmem_ctx_destroy(ctx);
    shmem_pe_quiet(NULL, 0);
}

/* Only the last PE runs out, and yet every PE is refused. */
static void teams_run_out(void) {
    enum { SPLITS = 1024 - 2 };
    static shmem_team_t teams[SPLITS], team, other;
    for (int i = 0; i < SPLITS; i++) CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, 1, 1, NULL, 0, &teams[i]));
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team) && team == SHMEM_TEAM_INVALID);
    shmem_team_destroy(teams[0]);
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, NULL, 0, &team, NULL, 0, &other));
    CHECK(team == SHMEM_TEAM_INVALID && other == SHMEM_TEAM_INVALID);
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &teams[0]) && sum_of(teams[0], 1) == pes);
    for (int i = 0; i < SPLITS; i++) shmem_team_destroy(teams[i]);
}

static void contexts_run_out_and_die_with_their_team(void) {
    static shmem_ctx_t ctx, last;
    for (int round = 0; round < 2; round++) {
        shmem_team_t team, owner;
        int count = 1;
        CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team));
        while (!shmem_team_create_ctx(team, SHMEM_CTX_SERIALIZED | SHMEM_CTX_NOSTORE, &ctx)) last = ctx, count++;
        CHECK(count == 16384 && ctx == SHMEM_CTX_INVALID);
        CHECK(!shmem_ctx_get_team(last, &owner) && owner == team);
        shmem_ctx_destroy(last);
        CHECK(!shmem_ctx_create(0, &ctx) && !shmem_ctx_get_team(ctx, &owner) && owner == SHMEM_TEAM_WORLD);
        shmem_ctx_destroy(ctx);
        shmem_team_destroy(team);
    }
}

/* The virtual node of a PE, by the forms K, K:cyclic and K:cyclic=N. */
static int node_of(int pe) {
    const char *nodes = getenv("FARSIDE_VIRTUAL_NODES");
    if (!nodes) return 0;
    if (!strstr(nodes, ":cyclic")) return pe * atoi(nodes) / pes;
    return pe / (strchr(nodes, '=') ? atoi(strchr(nodes, '=') + 1) : 1) % atoi(nodes);
}

int main(void) {
    start();
    int world[pes];
    for (int pe = 0; pe < pes; pe++) world[pe] = pe;
    int near = 0, shared[pes];
    for (int pe = 0; pe < pes; pe++) {
        CHECK(is_near(pe) == (node_of(pe) == node_of(me)));
        CHECK(is_near(pe) == (shmem_ptr(&me, pe) != NULL) && shmem_addr_accessible(&me, pe));
        if (is_near(pe)) shared[near++] = pe;
    }
    CHECK(shmem_team_n_pes(SHMEMX_TEAM_NODE) == near && sum_of(SHMEM_TEAM_SHARED, 1) == near);
    for (int round = 0; round < scaled(200); round++) split_randomly(SHMEM_TEAM_WORLD, world, pes, 2);
    for (int round = 0; round < 20; round++) split_randomly(SHMEM_TEAM_SHARED, shared, near, 2);
    grids();
    refusals();
    teams_run_out();
    contexts_run_out_and_die_with_their_team();
    return finish();
}
