/* Prints the process that each rank has allowed to attach to it, or 0. A host may allow all, which does not count. */
#define _GNU_SOURCE
#include "check.h"
#include <linux/prctl.h>
#include <sys/syscall.h>

static long ptracer;

int prctl(int option, unsigned long second, unsigned long third, unsigned long fourth, unsigned long fifth) {
    if (option == PR_SET_PTRACER && second != PR_SET_PTRACER_ANY) ptracer = second;
    return syscall(SYS_prctl, option, second, third, fourth, fifth);
}

int main(void) {
    start();
    printf("%ld\n", ptracer);
    return MPI_Finalize();
}
