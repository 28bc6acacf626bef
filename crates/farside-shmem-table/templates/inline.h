/* Small on-node accesses as inline code. <shmem.h> includes this when SHMEMX_INLINE is defined, as
 * `oshcc --inline` does. Profiling tools do not see the calls. */
#ifndef FARSIDE_INLINE_H
#define FARSIDE_INLINE_H

/* Used only for inlining: a routine's address is still the library's. */
#define FARSIDE_INLINE_FORM extern __inline__ __attribute__((__gnu_inline__, __always_inline__))
#define FARSIDE_IS_ALIGNED(pointer) ((uintptr_t)(pointer) % sizeof *(pointer) == 0)
#define FARSIDE_IS_SHORT(count, size) (__builtin_constant_p(count) && (count) > 0 && (count) <= 256 / (size))

#define FARSIDE_LIKELY(condition) __builtin_expect(!!(condition), 1)

/* One PE's copy of a region: how many bytes are accessible, and where they are mapped in this process. */
struct farside_part {
    uintptr_t len, start;
};

/* Region 0 is the symmetric heap, and region 1 the static data. `parts[pe][region]` describes a PE
 * below 4096, and `high_parts` the `high_count` PEs from `high_first` on. `starts` holds the address
 * of this PE's own copy. `pes` is 0 whenever the library must see every call. */
extern struct farside_address_map {
    struct farside_part parts[4096][2];
    uintptr_t starts[2], pes, reserved, high_first, high_count;
    struct farside_part (*high_parts)[2];
} farside_address_map_v2;

/* Finds the address of `pointer` on the PE whose `parts` these are, or returns 0. Pass 0 as `bytes` for
 * one aligned word: if such a word starts inside a region, all of it is inside. */
FARSIDE_INLINE_FORM int farside_find_in(int region, const void *pointer, size_t bytes, const struct farside_part *parts, uintptr_t *peer_copy) {
    uintptr_t offset = (uintptr_t)pointer - farside_address_map_v2.starts[region];
    uintptr_t len = parts[region].len;
    if (!FARSIDE_LIKELY(offset < len && bytes <= len - offset)) return 0;
    *peer_copy = parts[region].start + offset;
    return 1;
}

FARSIDE_INLINE_FORM int farside_find_on(const struct farside_part *parts, const void *pointer, size_t bytes, uintptr_t *peer_copy) {
    return farside_find_in(0, pointer, bytes, parts, peer_copy) || farside_find_in(1, pointer, bytes, parts, peer_copy);
}

FARSIDE_INLINE_FORM int farside_find(const void *pointer, size_t bytes, int pe, uintptr_t *peer_copy) {
    uintptr_t row = (unsigned)pe;
    if (FARSIDE_LIKELY(row < 4096)) return farside_find_on(farside_address_map_v2.parts[row], pointer, bytes, peer_copy);
    row -= farside_address_map_v2.high_first;
    return row < farside_address_map_v2.high_count &&
           farside_find_on(farside_address_map_v2.high_parts[row], pointer, bytes, peer_copy);
}

/* Aliases through which the inline forms call the library's routines. FARSIDE_FALLBACK also marks
 * the call as cold, so that the compiler moves it out of the fast path. */
#define FARSIDE_ALIAS(name) __asm__(#name)
#define FARSIDE_FALLBACK(name) __asm__(#name) __attribute__((__cold__))

void farside_shmem_fence(void) FARSIDE_FALLBACK(pshmem_fence);
FARSIDE_INLINE_FORM void shmem_fence(void) {
    if (FARSIDE_LIKELY(farside_address_map_v2.pes)) __atomic_thread_fence(__ATOMIC_RELEASE);
    else farside_shmem_fence();
}

void farside_shmem_quiet(void) FARSIDE_FALLBACK(pshmem_quiet);
FARSIDE_INLINE_FORM void shmem_quiet(void) {
    if (FARSIDE_LIKELY(farside_address_map_v2.pes)) __atomic_thread_fence(__ATOMIC_SEQ_CST);
    else farside_shmem_quiet();
}

@ROUTINES@

#endif
