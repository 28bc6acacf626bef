/* Runs a job with no ptrace rights, no cross-memory attach, no /dev/shm and no network. */
#include "check.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define RETURN(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define FATAL(call) UNLESS(call, 1), RETURN(SECCOMP_RET_KILL_PROCESS)

static long word = 5;

int main(void) {
    struct sock_filter rules[] = {
        LOAD(nr), FATAL(SYS_ptrace), FATAL(SYS_process_vm_readv), FATAL(SYS_process_vm_writev), FATAL(SYS_pidfd_getfd),
        UNLESS(SYS_socket, 4), LOAD(args[0]), UNLESS(AF_UNIX, 1), RETURN(SECCOMP_RET_ALLOW), RETURN(SECCOMP_RET_KILL_PROCESS),
        /* No file can be opened at all, under /proc and /dev/shm or elsewhere. */
        UNLESS(SYS_openat, 1), RETURN(SECCOMP_RET_ERRNO | EACCES), RETURN(SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(!prctl(PR_SET_DUMPABLE, 0) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
    start();
    char *block = shmem_malloc(256 << 20);
    memset(shmem_ptr(block, next), 1, 256 << 20);
    shmem_long_atomic_inc(&word, next);
    shmem_barrier_all();
    CHECK(word == 6 && block[(256 << 20) - 1] == 1);
    return finish();
}
