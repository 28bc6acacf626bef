/* Asking Linux about NUMA domains. Include it after a check.h. */
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

/* The test binds process `n` of two to a CPU of domain `n`. */
static void check_binding(void) {
    unsigned domain;
    CHECK(getcpu(NULL, &domain) == 0 && (int)domain == me);
}

static int domain_of(volatile char *byte) {
    int domain;
    CHECK(syscall(SYS_get_mempolicy, &domain, NULL, 0, byte, MPOL_F_ADDR | MPOL_F_NODE) == 0);
    return domain;
}

/* Writes a byte, and gives the domain of its page. */
static int touch(volatile char *byte) {
    *byte = *byte;
    return domain_of(byte);
}
