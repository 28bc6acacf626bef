/* The two exported address maps. It is built with --inline. */
#include "check.h"

/* As the header of the first release declared it. */
extern struct {
    struct {
        uintptr_t len, start;
    } twins[4096][2];
    uintptr_t starts[2], pes;
} farside_address_map_v1;

/* What a program that was built with that header finds. */
static void *find_in_v1(int region, void *pointer, int pe) {
    uintptr_t offset = (uintptr_t)pointer - farside_address_map_v1.starts[region];
    if (offset >= farside_address_map_v1.twins[pe][region].len) return NULL;
    return (void *)(farside_address_map_v1.twins[pe][region].start + offset);
}

/* The library asserts the same size. */
_Static_assert(sizeof farside_address_map_v2 == 131128, "the layout has been released");

static long variable;

int main(void) {
    start();
    long *block = shmem_calloc(1, sizeof *block);
    CHECK(find_in_v1(0, block, next) == shmem_ptr(block, next) && !find_in_v1(0, block, pes));
    CHECK(find_in_v1(1, &variable, next) == shmem_ptr(&variable, next));
    CHECK(farside_address_map_v1.pes == (uintptr_t)pes);

    /* No test can start a million PEs, so this gives the job's PEs high numbers too, in the program's copy of the map.
     * The library would refuse those numbers, so only inline code can make these calls work. */
    const int high = 1000000;
    uintptr_t found;
    farside_address_map_v2.high_parts = farside_address_map_v2.parts;
    farside_address_map_v2.high_first = high, farside_address_map_v2.high_count = pes;
    shmem_long_p(block, 5 + me, high + next);
    shmem_long_atomic_add(&variable, 7 + me, high + next);
    CHECK(!farside_find(block, 0, high - 1, &found) && !farside_find(block, 0, high + pes, &found));
    CHECK(!farside_find(block, 0, -1, &found));
    farside_address_map_v2.high_parts = NULL, farside_address_map_v2.high_count = 0;
    shmem_barrier_all();
    CHECK(*block == 5 + previous && variable == 7 + previous);

    shmem_finalize();
    CHECK(!find_in_v1(0, block, next) && !farside_address_map_v1.pes);
    if (me == 0) puts("passed");
    return 0;
}
