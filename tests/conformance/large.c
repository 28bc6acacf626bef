/* Large puts, which a target that is waiting helps to copy. */
#include "check.h"

enum { MOST = 3 << 20 };
static unsigned char static_from[MOST], static_to[MOST + 16];
static uint64_t arrived, taken;

static unsigned char byte(size_t at, unsigned round) { return (unsigned char)(at ^ at >> 8 ^ at >> 15) + round; }

/* PE 0 sends to the last PE, and changes its source as soon as the put returns. */
static void send(unsigned char *to, unsigned char *from, size_t len) {
    static unsigned round;
    round++;
    if (me == pes - 1) to[0] = to[len + 1] = 77, shmem_fence(), shmem_signal_set(&taken, round, 0);
    if (me == 0) {
        for (size_t at = 0; at < len; at++) from[at] = byte(at, round);
        shmem_signal_wait_until(&taken, SHMEM_CMP_EQ, round);
        shmem_putmem_signal(to + 1, from, len, &arrived, round, SHMEM_SIGNAL_SET, pes - 1);
        for (size_t at = len; at > 4096; at -= 4096) from[at - 1]++;
    }
    if (me != pes - 1) return;
    shmem_signal_wait_until(&arrived, SHMEM_CMP_EQ, round);
    for (size_t at = len; at-- > 0;) CHECK(to[at + 1] == byte(at, round));
    CHECK(to[0] == 77 && to[len + 1] == 77);
}

/* Every PE puts to PE 0 at once, from a block so new that PE 0 may not know of it yet. */
static void gather(size_t count) {
    long *to = shmem_malloc(pes * count * sizeof *to), *from = shmem_malloc(count * sizeof *from);
    for (size_t at = 0; at < count; at++) from[at] = me * count + at;
    shmem_long_put(to + me * count, from, count, 0);
    shmem_barrier_all();
    for (size_t at = 0; me == 0 && at < pes * count; at++) CHECK(to[at] == (long)at);
    shmem_free(from), shmem_free(to);
}

int main(void) {
    start();
    unsigned char *tos[] = {shmem_malloc(MOST + 16), static_to};
    unsigned char *froms[] = {shmem_malloc(MOST), static_from, malloc(MOST)};
    for (int i = 0; i < 24; i++) send(tos[i % 2] + draw(8), froms[i % 3], i < 6 ? (128u << 10) + i * 32 - 1 : MOST - draw(2 << 20));
    for (size_t count = 1 << 14; count < 1 << 20; count *= 3) gather(count);
    /* Past the last cache, copies use streaming stores. */
    enum { LONG = 25 << 20 };
    unsigned char *to = shmem_malloc(LONG + 2), *from = shmem_malloc(LONG), *private = malloc(LONG);
    send(to, from, LONG - 3), send(to, private, LONG - 5);
    free(private), free(froms[2]);
    return finish();
}
