/* Small on-node accesses as inline code. <shmem.h> includes this when SHMEMX_INLINE is defined, as
 * `oshcc --inline` does. Profiling tools do not see the calls. */
#ifndef FARSIDE_INLINE_H
#define FARSIDE_INLINE_H

/* Used only for inlining: a routine's address is still the library's. */
#define FARSIDE_INLINE_FORM extern __inline__ __attribute__((__gnu_inline__, __always_inline__))
#define FARSIDE_IS_ALIGNED(pointer) ((uintptr_t)(pointer) % sizeof *(pointer) == 0)
#define FARSIDE_IS_SHORT(count, size) (__builtin_constant_p(count) && (count) > 0 && (count) <= 256 / (size))

struct farside_stretch {
    uintptr_t start, len, shift, stride;
};

/* `pes` is 0 whenever the library must see every call. */
extern struct farside_address_map {
    uintptr_t pes;
    struct farside_stretch heap, statics;
} farside_address_map_v1;

/* `bytes` is 0 for one aligned word, which is inside a stretch if it starts inside. */
FARSIDE_INLINE_FORM int farside_holds(const struct farside_stretch *stretch, uintptr_t address, size_t bytes) {
    uintptr_t offset = address - stretch->start;
    return offset < stretch->len && bytes <= stretch->len - offset;
}

FARSIDE_INLINE_FORM int farside_find(const void *pointer, size_t bytes, int pe, uintptr_t *twin) {
    const struct farside_address_map *map = &farside_address_map_v1;
    uintptr_t address = (uintptr_t)pointer, index = (unsigned)pe;
    if (__builtin_expect(index >= map->pes, 0)) return 0;
    if (__builtin_expect(farside_holds(&map->heap, address, bytes), 1))
        *twin = address + map->heap.shift + index * map->heap.stride;
    else if (__builtin_expect(farside_holds(&map->statics, address, bytes), 1))
        *twin = address + map->statics.shift + index * map->statics.stride;
    else
        return 0;
    return 1;
}

FARSIDE_API void pshmem_fence(void);
FARSIDE_INLINE_FORM void shmem_fence(void) {
    if (__builtin_expect(farside_address_map_v1.pes != 0, 1)) __atomic_thread_fence(__ATOMIC_RELEASE);
    else pshmem_fence();
}

FARSIDE_API void pshmem_quiet(void);
FARSIDE_INLINE_FORM void shmem_quiet(void) {
    if (__builtin_expect(farside_address_map_v1.pes != 0, 1)) __atomic_thread_fence(__ATOMIC_SEQ_CST);
    else pshmem_quiet();
}

@ROUTINES@

#endif
