/* Usage: memory CASE. How much memory a job takes. */
#define _GNU_SOURCE
#include "check.h"
#include <glob.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MIB = 1 << 20 };
static const size_t GIB = 1 << 30;

/* The bytes of a block that have memory, whichever process has touched them. */
static size_t backed(void *block, size_t len) {
    size_t page = sysconf(_SC_PAGESIZE), lead = (uintptr_t)block % page, pages = (lead + len + page - 1) / page, count = 0;
    unsigned char *is_there = malloc(pages);
    CHECK(mincore((char *)block - lead, lead + len, is_there) == 0);
    for (size_t i = 0; i < pages; i++) count += is_there[i] & 1;
    free(is_there);
    return count * page;
}

/* Memory that is used again is zeroed and moved without being touched. */
static int untouched(void) {
    start();
    char *block = shmem_malloc(GIB);
    CHECK(block && backed(block, GIB) < MIB);
    shmem_barrier_all();
    shmem_char_p(block + GIB / 2, 7, next);
    shmem_free(block);
    block = shmem_calloc(GIB, 1);
    CHECK(block && block[GIB / 2] == 0 && backed(block, GIB) < 4 * MIB);
    block[5] = 1, block[GIB - 1] = 2;
    char *wall = shmem_malloc(64), *moved = shmem_realloc(block, GIB + MIB);
    CHECK(moved && moved != block && moved[5] == 1 && moved[GIB / 2] == 0 && moved[GIB - 1] == 2);
    CHECK(backed(moved, GIB) < 4 * MIB && resident_kib() < 64 << 10);
    shmem_free(wall), shmem_free(moved);
    return finish();
}

/* A hole in the old block must become zeros where an earlier block has left data. */
static int moved_over_old_data(void) {
    const size_t len = 4 * MIB;
    start();
    char *dirty = shmem_malloc(2 * len), *block = shmem_calloc(len, 1), *wall = shmem_malloc(64);
    memset(dirty, 1, 2 * len), block[len / 2] = 2;
    shmem_free(dirty);
    CHECK(shmem_realloc(block, 2 * len) == dirty && wall);
    for (size_t i = 0; i < len; i++) CHECK(dirty[i] == (i == len / 2 ? 2 : 0));
    return finish();
}

/* The memory that the node's file has. Unlike `backed`, it counts pages that were committed and never touched. */
static size_t file_bytes(void) {
    glob_t fds;
    struct stat status = {0};
    CHECK(glob("/proc/self/fd/*", 0, NULL, &fds) == 0);
    for (size_t i = 0; i < fds.gl_pathc; i++) {
        char name[100] = "";
        if (readlink(fds.gl_pathv[i], name, sizeof name - 1) > 0 && strstr(name, "memfd:farside")) stat(fds.gl_pathv[i], &status);
    }
    return (size_t)status.st_blocks * 512;
}

static int committed(void) {
    start();
    CHECK(shmem_malloc(100 * MIB) && file_bytes() >= (size_t)pes * 100 * MIB);
    return finish();
}

/* A figure in one of the kernel's files about this process. */
static long figure(const char *path, const char *format) {
    long kib = 0;
    char line[200];
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file)) sscanf(line, format, &kib);
    fclose(file);
    return kib;
}

static long huge_kib(void) { return figure("/proc/self/smaps_rollup", "ShmemPmdMapped: %ld"); }

static long peak_kib(void) { return figure("/proc/self/status", "VmHWM: %ld"); }

/* The used half of a block gets as many huge pages as a committed block of that size would. The rest gets none. */
static int huge_pages(void) {
    start();
    int is_committed = getenv("FARSIDE_COMMIT_HEAP") != NULL;
    const long wanted = is_committed ? 0 : atol(getenv("HUGE_KIB"));
    volatile char *block = shmem_align(2 * MIB, is_committed ? 16 * MIB : 32 * MIB);
    for (size_t i = 16 * MIB; !is_committed && i < 32 * MIB; i += MIB) block[i] = 1;
    for (size_t i = 0; i < 16 * MIB; i += 512) block[i] = i / 512;
    do {
        usleep(1000);
        for (size_t i = 0; i < 16 * MIB; i += 512) CHECK(block[i] == (char)(i / 512));
    } while (huge_kib() < wanted);
    CHECK(is_committed || backed((void *)block, 32 * MIB) < 18 * MIB);
    printf("%ld", huge_kib());
    shmem_finalize();
    return 0;
}

/* Neither end holds more than a few windows of what is under way, however much that is. */
static int flood(void) {
    const size_t len = 64 * MIB, sizes[] = {64, 4096, 16384, 16385, 65536, MIB, len};
    static uint64_t signal;
    start();
    char *block = shmem_malloc(len), *local = malloc(len);
    memset(block, 1, len), memset(local, 2, len);
    shmem_barrier_all();
    const long before = peak_kib();
    for (size_t s = 0; s < sizeof sizes / sizeof *sizes; s++) {
        const size_t size = sizes[s], count = size < 4096 ? 400000 : len / size;
        for (int kind = 0; kind < 3; kind++) {
            for (size_t i = 0; i < count; i++) {
                if (kind == 0) shmem_putmem_nbi(block + i * size, local + i * size, size, next);
                if (kind == 1) shmem_getmem_nbi(local + i * size, block + i * size, size, next);
                if (kind == 2) shmem_putmem_signal(block + i * size, local + i * size, size, &signal, 1, SHMEM_SIGNAL_ADD, next);
            }
            shmem_barrier_all();
            if (peak_kib() - before > 24 << 10) fprintf(stderr, "%ld KiB for kind %d of %zu bytes\n", peak_kib() - before, kind, size);
            CHECK(peak_kib() - before <= 24 << 10);
        }
    }
    CHECK(block[len - 1] == 2 && local[len - 1] == 2);
    return finish();
}

int main(int argc, char **argv) {
#define CASE(name) if (argc > 1 && !strcmp(argv[1], #name)) return name()
    CASE(untouched); CASE(moved_over_old_data); CASE(committed); CASE(huge_pages); CASE(flood);
    return 2;
}
