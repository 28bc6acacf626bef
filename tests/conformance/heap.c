/* The symmetric heap. */
#include "check.h"

static int is_all(const unsigned char *bytes, size_t len, int value) {
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != value) return 0;
    return 1;
}

/* Random allocations and frees. A neighbour fills each block, and the contents must survive. */
static void random_calls(void) {
    enum { SLOTS = 24 };
    unsigned char *blocks[SLOTS] = {0};
    size_t lens[SLOTS] = {0};
    for (int round = 0; round < scaled(500); round++) {
        int slot = draw(SLOTS), fill = slot + 1;
        size_t len = draw(8) ? draw(1 << draw(20)) + 1 : 0, align = 8ul << draw(14);
        CHECK(is_all(blocks[slot], lens[slot], fill));
        if (draw(2)) {
            blocks[slot] = shmem_realloc(blocks[slot], len);
            CHECK(is_all(blocks[slot], len < lens[slot] ? len : lens[slot], fill));
        } else {
            shmem_free(blocks[slot]);
            int kind = draw(4);
            blocks[slot] = kind == 0   ? shmem_malloc(len)
                           : kind == 1 ? shmem_calloc(len, 1)
                           : kind == 2 ? shmem_align(align, len)
                                       : shmem_malloc_with_hints(len, SHMEM_MALLOC_SIGNAL_REMOTE);
            CHECK(kind != 1 || is_all(blocks[slot], len, 0));
            CHECK((uintptr_t)blocks[slot] % (kind == 2 ? align : 16) == 0);
        }
        CHECK((blocks[slot] == NULL) == (len == 0));
        lens[slot] = len;
        shmem_sync_all();
        if (len) {
            void *bytes = is_near(next) ? shmem_ptr(blocks[slot], next) : malloc(len);
            memset(bytes, fill, len);
            if (!is_near(next)) shmem_putmem(blocks[slot], bytes, len, next), free(bytes);
        }
        shmem_barrier_all();
    }
    for (int slot = 0; slot < SLOTS; slot++) shmem_free(blocks[slot]);
}

/* A peer writes as soon as its call returns, so zeroing or moving must be over by then. */
static void blocks_are_ready_on_return(void) {
    for (int round = 0; round < scaled(100); round++) {
        enum { COUNT = 20000 };
        long *block = shmem_calloc(COUNT, sizeof *block), *wall = shmem_malloc(64);
        shmem_long_p(block + COUNT - 1, 5, next);
        block = shmem_realloc(block, 2 * COUNT * sizeof *block);
        shmem_long_atomic_add(block + COUNT - 1, 1, next);
        shmem_free(wall);
        CHECK(block[COUNT - 1] == 6);
        shmem_free(block);
    }
}

static void what_cannot_be_had_is_null_everywhere(void) {
    char *block = shmem_malloc(100);
    memset(block, 3, 100);
    CHECK(shmem_malloc(SIZE_MAX) == NULL && shmem_malloc(1ul << 46) == NULL);
    CHECK(shmem_calloc(1ul << 33, 1ul << 33) == NULL && shmem_align(1ul << 60, 8) == NULL);
    CHECK(shmem_realloc(block, 1ul << 46) == NULL && is_all((void *)block, 100, 3));
    shmem_free(block);
}

/* Only PE 0 makes these calls, so a barrier in any of them would be out of step. */
static void empty_calls_are_local(void) {
    if (me != 0) return;
    CHECK(!shmem_malloc(0) && !shmem_calloc(0, 8) && !shmem_calloc(8, 0) && !shmem_align(64, 0));
    CHECK(!shmem_realloc(NULL, 0));
    shmem_free(NULL);
}

static void large_blocks_come_back_zeroed_and_aligned(void) {
    const size_t len = (33 << 20) + 1000;
    for (int round = 0; pes <= 4 && round < 2; round++) {
        unsigned char *small = shmalloc(100), *block = shmem_calloc(len, 1), *far = shmemalign(1 << 26, 8);
        CHECK(is_all(block, len, 0) && far && (uintptr_t)far % (1 << 26) == 0);
        memset(block, 1, len), memset(small, 2, 100);
        shfree(block), shfree(far);
        small = shrealloc(small, 200);
        CHECK(is_all(small, 100, 2));
        shfree(small);
    }
}

/* A mistake, but one that other libraries let pass, so programs that make it exist. */
static void a_small_overrun_of_the_last_block_goes_through(void) {
    long *block = shmem_malloc(sizeof *block), values[4] = {1, 2, 3, 4};
    shmem_long_put(block, values, 4, next);
    shmem_barrier_all();
    CHECK(shmem_long_g(block + 3, next) == 4);
    shmem_free(block);
}

int main(void) {
    start();
    if (!is_checked()) a_small_overrun_of_the_last_block_goes_through();
    random_calls();
    blocks_are_ready_on_return();
    what_cannot_be_had_is_null_everywhere();
    empty_calls_are_local();
    large_blocks_come_back_zeroed_and_aligned();
    return finish();
}
