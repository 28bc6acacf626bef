/* Mailboxes. */
#include "check.h"
#include <shmemx.h>

static int depth;

static shmemx_mailbox_t create(shmem_team_t team, size_t item_bytes, shmemx_mailbox_handler_t *handler, void *arg) {
    shmemx_mailbox_t box;
    CHECK(shmemx_mailbox_create(team, item_bytes, handler, arg, &box) == 0);
    return box;
}

static long total_of(long value) {
    static long mine, all;
    mine = value;
    shmem_sync_all();
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &all, &mine, 1);
    return all;
}

/* Every byte of an item has the same value. */
struct tally { size_t item_bytes; long items, sum; };

static void add_up(const void *items, size_t count, void *arg) {
    struct tally *tally = arg;
    CHECK(count > 0 && (uintptr_t)items % 64 == 0);
    for (const unsigned char *item = items; count-- > 0; item += tally->item_bytes) {
        CHECK(item[0] == item[tally->item_bytes - 1] && item[0] % pes == me);
        tally->items++, tally->sum += item[0];
    }
}

/* No handler gets an item of the next round before its own drain has returned. */
static void items_of_any_size_arrive_once(size_t item_bytes, long count) {
    static unsigned char item[1 << 16];
    struct tally tally = {item_bytes, 0, 0};
    shmemx_mailbox_t box = create(SHMEM_TEAM_WORLD, item_bytes, add_up, &tally);
    for (int round = 0; round < 2; round++) {
        struct tally expected = {0, 0, 0};
        for (long i = 0; i < count; i++) {
            item[0] = item[item_bytes - 1] = i + round;
            CHECK(shmemx_mailbox_send(box, item, item[0] % pes) == 0);
            if (item[0] % pes == me) expected.items += pes, expected.sum += pes * item[0];
        }
        CHECK(shmemx_mailbox_drain(box) == 0 && tally.items == expected.items && tally.sum == expected.sum);
        tally.items = tally.sum = 0;
    }
    shmemx_mailbox_destroy(box);
}

/* Each item is sent back and forth between two mailboxes, and passes PE 0 every other time. */
struct token { long hops, owner, padding[126]; };
static shmemx_mailbox_t boxes[2];
static long hops, handled_on_zero;

static void bounce(const void *items, size_t count, void *other) {
    CHECK(depth++ == 0);
    for (size_t i = 0; i < count; i++) {
        struct token token = ((const struct token *)items)[i];
        hops++;
        if (--token.hops > 0) shmemx_mailbox_send(*(shmemx_mailbox_t *)other, &token, other == boxes ? 0 : token.owner);
    }
    /* A handler may communicate in other ways too. */
    if (other != boxes) shmem_long_atomic_add(&handled_on_zero, count, 0);
    depth--;
}

static void handlers_send_while_one_pe_gets_all_the_traffic(long count) {
    for (int i = 0; i < 2; i++) boxes[i] = create(SHMEM_TEAM_WORLD, sizeof(struct token), bounce, &boxes[1 - i]);
    for (long i = 0; i < count; i++) shmemx_mailbox_send(boxes[0], &(struct token){.hops = 6, .owner = me}, 0);
    shmemx_mailbox_drain(boxes[1]);
    CHECK(total_of(hops) == 6 * count * pes);
    shmem_barrier_all();
    CHECK(handled_on_zero == (me == 0 ? 3 * count * pes : 0));
    shmemx_mailbox_destroy(boxes[0]), shmemx_mailbox_destroy(boxes[1]);
}

static long parcels[128];

static void read_parcel(const void *items, size_t count, void *got) {
    for (size_t i = 0; i < count; i++) *(long *)got += parcels[((const int *)items)[i]];
}

/* The team numbers its PEs backwards. A put that was complete before a send has arrived before the handler runs, and destroy drains. */
static void a_team_has_its_own_ranks(void) {
    shmem_team_t team;
    long got = 0;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -2, (pes + 1) / 2, NULL, 0, &team) == 0);
    if (team == SHMEM_TEAM_INVALID) return;
    shmemx_mailbox_t box = create(team, sizeof me, read_parcel, &got);
    shmem_long_p(&parcels[me], 7, pes - 1), shmem_quiet();
    shmemx_mailbox_send(box, &me, 0);
    shmemx_mailbox_destroy(box);
    CHECK(got == (me == pes - 1 ? 7 * shmem_team_n_pes(team) : 0));
    shmem_team_destroy(team);
}

static void a_bad_argument_on_one_pe_fails_on_all(void) {
    const size_t sizes[] = {0, (1 << 16) + 1, pes > 1 ? 16 : 0};
    shmemx_mailbox_t box;
    for (int i = 0; i < 3; i++) CHECK(shmemx_mailbox_create(SHMEM_TEAM_WORLD, me == 0 ? sizes[i] : 8, add_up, NULL, &box) != 0);
    CHECK(shmemx_mailbox_create(SHMEM_TEAM_WORLD, 8, me == pes - 1 ? NULL : add_up, NULL, &box) != 0);
    CHECK(shmemx_mailbox_create(SHMEM_TEAM_INVALID, 8, add_up, NULL, &box) != 0 && box == SHMEMX_MAILBOX_INVALID);
    shmemx_mailbox_destroy(box);
}

int main(void) {
    start();
    const size_t sizes[] = {1, 4, 8, 16, 1000, 1 << 16};
    for (int i = pes > 8 ? 3 : 0; i < 6; i++) items_of_any_size_arrive_once(sizes[i], sizes[i] > 1000 ? 20 : sizes[i] == 1000 ? 20000 / pes + 2000 : 20000);
    handlers_send_while_one_pe_gets_all_the_traffic(pes > 8 ? 100 : 1500);
    a_team_has_its_own_ranks();
    a_bad_argument_on_one_pe_fails_on_all();
    return finish();
}
