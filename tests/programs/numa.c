/* On two PEs in two NUMA domains: each page is in its owner's domain, though the peer touches it first. */
#define _GNU_SOURCE
#include "check.h"
#include "domains.h"
#include <fcntl.h>

static char zeroed[MIB], initialised[MIB] = {1};
extern char end; /* Of the static data. */

static void check_peers(char *mine) { CHECK(touch(shmem_ptr(mine, next)) == next); }

/* Of the pages of the node's file that this PE has written since `clear_refs`, how many more are in its domain than not. */
static int lead_of_own_domain(void) {
    const uint64_t SOFT_DIRTY = 1ul << 55, PRESENT = 1ul << 63;
    const size_t page = sysconf(_SC_PAGESIZE);
    int lead = 0, pagemap = open("/proc/self/pagemap", O_RDONLY);
    char line[400], *from, *to;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) {
        if (!strstr(line, " rw-s ") || !strstr(line, "memfd:farside") || sscanf(line, "%p-%p", (void **)&from, (void **)&to) != 2) continue;
        size_t count = (to - from) / page;
        uint64_t *flags = calloc(count, 8);
        CHECK(pread(pagemap, flags, count * 8, (uintptr_t)from / page * 8) > 0);
        for (size_t i = 0; i < count; i++)
            if (flags[i] & SOFT_DIRTY && flags[i] & PRESENT) lead += domain_of(from + i * page) == me ? 1 : -1;
        free(flags);
    }
    return lead;
}

/* A sync writes to this PE's sync slots, and 64 go round them. Their first page may also hold the peer's. */
static void sync_slots(void) {
    shmem_team_t teams[8] = {SHMEM_TEAM_WORLD, SHMEM_TEAM_SHARED};
    for (int i = 2; i < 8; i++) CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 2, NULL, 0, teams + i));
    CHECK(write(open("/proc/self/clear_refs", O_WRONLY), "4", 1) == 1);
    for (int i = 0; i < 8 * 64; i++) shmem_team_sync(teams[i % 8]);
    CHECK(lead_of_own_domain() > 4);
}

int main(void) {
    start();
    check_binding();
    check_peers(zeroed + MIB / 2), check_peers(initialised), check_peers(initialised + MIB / 2), check_peers(&end - 1);
    shmem_barrier_all();
    /* The second block gets the addresses of the first, whose memory has gone back to the system. */
    for (int round = 0; round < 2; round++) {
        char *block = shmem_malloc(40 * MIB);
        for (int at = 0; at < 40 * MIB; at += MIB) check_peers(block + at);
        shmem_free(block);
    }
    shmem_barrier_all();
    sync_slots();
    return finish();
}
