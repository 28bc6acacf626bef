/* memcpy and its kin. The linker's --wrap sends the program's calls here, and leaves other libraries'
 * calls alone. The build takes the names for --wrap from the lines that start with WRAP. */
#include "../runs.h"

void farside_record_call(const void *pointer, size_t len, enum run_kind kind, uintptr_t code);

/* A program may poll a flag by comparing it, or by copying that one word. */
#define TESTS(pointer, len) farside_record_call(pointer, len, TESTED_LOAD, CALLER)
#define LOADS(pointer, len) farside_record_call(pointer, len, (len) <= 8 ? TESTED_LOAD : DATA_LOAD, CALLER)
#define STORES(pointer, len) farside_record_call(pointer, len, STORE, CALLER)
#define COPIES(len) (LOADS(source, len), STORES(dest, len))

#define WRAP(name, Result, parameters, arguments, accesses) \
    Result __real_##name parameters; \
    Result __wrap_##name parameters { return accesses, __real_##name arguments; }

size_t strnlen(const char *text, size_t most);

/* The bytes that a function reads of a string, if it stops after `most`. */
static size_t extent(const char *text, size_t most) {
    const size_t len = strnlen(text, most);
    return len + (len < most);
}

#define WHOLE(text) extent(text, PTRDIFF_MAX)

/* A comparison need not read past the first difference. */
static size_t compared(const char *a, const char *b, size_t most, int stops_at_zero) {
    size_t len = 0;
    while (len < most && a[len] == b[len] && (a[len] || !stops_at_zero)) len++;
    return len + (len < most);
}

#define COMPARES(most, stops_at_zero) (TESTS(a, compared(a, b, most, stops_at_zero)), TESTS(b, compared(a, b, most, stops_at_zero)))

WRAP(memcpy, void *, (void *dest, const void *source, size_t len), (dest, source, len), COPIES(len))
WRAP(memmove, void *, (void *dest, const void *source, size_t len), (dest, source, len), COPIES(len))
WRAP(mempcpy, void *, (void *dest, const void *source, size_t len), (dest, source, len), COPIES(len))
WRAP(memset, void *, (void *dest, int byte, size_t len), (dest, byte, len), STORES(dest, len))
WRAP(bzero, void, (void *dest, size_t len), (dest, len), STORES(dest, len))
WRAP(memcmp, int, (const void *a, const void *b, size_t len), (a, b, len), COMPARES(len, 0))
WRAP(bcmp, int, (const void *a, const void *b, size_t len), (a, b, len), COMPARES(len, 0))
WRAP(strlen, size_t, (const char *text), (text), LOADS(text, WHOLE(text)))
WRAP(strcpy, char *, (char *dest, const char *source), (dest, source), COPIES(WHOLE(source)))
WRAP(stpcpy, char *, (char *dest, const char *source), (dest, source), COPIES(WHOLE(source)))
WRAP(strncpy, char *, (char *dest, const char *source, size_t len), (dest, source, len), (LOADS(source, extent(source, len)), STORES(dest, len)))
WRAP(strcat, char *, (char *dest, const char *source), (dest, source), (LOADS(source, WHOLE(source)), STORES(dest + WHOLE(dest) - 1, WHOLE(source))))
WRAP(strcmp, int, (const char *a, const char *b), (a, b), COMPARES(SIZE_MAX, 1))
WRAP(strncmp, int, (const char *a, const char *b, size_t len), (a, b, len), COMPARES(len, 1))

/* What _FORTIFY_SOURCE calls. */
WRAP(__memcpy_chk, void *, (void *dest, const void *source, size_t len, size_t room), (dest, source, len, room), COPIES(len))
WRAP(__memmove_chk, void *, (void *dest, const void *source, size_t len, size_t room), (dest, source, len, room), COPIES(len))
WRAP(__memset_chk, void *, (void *dest, int byte, size_t len, size_t room), (dest, byte, len, room), STORES(dest, len))

/* What Clang calls, from version 15. */
__typeof__(__wrap_memcpy) __tsan_memcpy __attribute__((alias("__wrap_memcpy")));
__typeof__(__wrap_memmove) __tsan_memmove __attribute__((alias("__wrap_memmove")));
__typeof__(__wrap_memset) __tsan_memset __attribute__((alias("__wrap_memset")));
