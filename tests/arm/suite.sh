#!/bin/sh
# Runs the named parts in the Arm guest. It reports every job, and fails if any did.
cd /stage/tests
failures=0
# A mask. Emulated CPUs that spin for each other take very long on a busy machine, so most jobs get one CPU.
cpus=1

# expect STATUS PATTERN OSHRUN_ARGUMENT...: the job must end with that status, and its output must match the pattern.
expect() {
    local wanted=$1 pattern=$2 start=$(date +%s) output
    shift 2
    output=$(timeout 900 taskset $cpus oshrun "$@" 2>&1)
    case $?:$output in
        $wanted:$pattern) echo "ok: $* ($(($(date +%s) - start)) s)" ;;
        *) printf 'FAILED: %s\n%s\n' "$*" "$output"; failures=$((failures + 1)) ;;
    esac
}

passes() { expect 0 '*passed' "$@"; }

node() {
    for program in conformance/*; do
        # On two PEs, this one would make a million calls.
        [ $program = conformance/nonblocking ] && pes=3 || pes=2
        passes -n $pes "$program"
    done
}

# PEs that have a CPU each spin, and help with each other's large puts.
parallel() {
    local cpus=3
    passes -n 2 conformance/large
    passes -n 2 conformance/locks
}

network() {
    passes -n 2 --virtual-nodes 2 conformance/statics
    passes -n 2 --virtual-nodes 2 conformance/locks
    FARSIDE_TRANSPORT=ofi passes -n 2 --virtual-nodes 2 small-stack/each_kind
}

builds() {
    for program in inline/* no-pie/* static/* norelro/*; do passes -n 2 "$program"; done
}

# Where pages are 64 KiB, a heap of 1 GiB is not aligned to huge pages, and the default one is.
pages() {
    SHMEM_SYMMETRIC_SIZE=8M passes -n 3 conformance/teams
    SHMEM_SYMMETRIC_SIZE=1G FARSIDE_COMMIT_HEAP=on passes -n 2 plain/memory committed
    passes -n 2 plain/memory untouched
    passes -n 2 plain/memory moved_over_old_data
}

# Pausing threads, redirecting a library's calls, and switching and unwinding stacks.
process() {
    passes -n 2 plain/process threads_during_init
    passes -n 2 --virtual-nodes 2 plain/process children
    passes -n 2 --virtual-nodes 2 small-stack/each_kind
    expect 1 '*PE 0 writes it in shmem_long_put at*bugs.c:*' -n 3 --check small-stack/bugs no_fence
}

for part; do "$part"; done
[ $failures = 0 ]
