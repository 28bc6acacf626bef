/* The routines that pass a long double by value, and its reduce kernels. See long_double.rs. */
#include <stddef.h>

_Static_assert(sizeof(long double) == 16, "LongDouble in long_double.rs has this size");

/* `Call` in call.rs. */
struct call {
    const char *routine;
    void *context;
};
#define DEFAULT_CONTEXT ((void *)1)

void farside_put_one(struct call call, long double *dest, const long double *source, int pe);
void farside_get_one(struct call call, long double *dest, const long double *source, int pe);

void farside_shmem_longdouble_p(long double *dest, long double value, int pe) {
    farside_put_one((struct call){"shmem_longdouble_p", DEFAULT_CONTEXT}, dest, &value, pe);
}

void farside_shmem_ctx_longdouble_p(void *context, long double *dest, long double value, int pe) {
    farside_put_one((struct call){"shmem_ctx_longdouble_p", context}, dest, &value, pe);
}

long double farside_shmem_longdouble_g(const long double *source, int pe) {
    long double value;
    farside_get_one((struct call){"shmem_longdouble_g", DEFAULT_CONTEXT}, &value, source, pe);
    return value;
}

long double farside_shmem_ctx_longdouble_g(void *context, const long double *source, int pe) {
    long double value;
    farside_get_one((struct call){"shmem_ctx_longdouble_g", context}, &value, source, pe);
    return value;
}

typedef long double unaligned __attribute__((aligned(1), may_alias));

#define KERNEL(name, result) \
    void farside_fold_##name(unaligned *out, const unaligned *left, const unaligned *right, size_t count) { \
        for (size_t i = 0; i < count; i++) { \
            long double a = left[i], b = right[i]; \
            out[i] = result; \
        } \
    }

KERNEL(sum, a + b)
KERNEL(prod, a * b)
KERNEL(min, b < a || a != a ? b : a)
KERNEL(max, b > a || a != a ? b : a)
