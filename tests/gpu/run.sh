#!/bin/sh
# Runs every GPU test and example of the bundle, the most basic first, and times the modes. It needs nvcc and a GPU, and shares the PEs out among all that it sees.
# It goes on after a failure, starts nothing after 410 seconds, and leaves all that it prints in report.txt.
# NVCC is the compiler with its options, STEPS the length of the timed runs, and LIMIT the seconds that one job may take.
set -u
cd "$(dirname "$0")/../.." || exit
export LD_LIBRARY_PATH="$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export CUDA_MODULE_LOADING=EAGER
nvcc=${NVCC:-nvcc -O2 -std=c++17 -arch=native} start=$(date +%s)

# Runs a command, and adds a line about it to the summary.
try() {
    echo "== $*"
    before=$(date +%s)
    if [ $((before - start)) -ge 410 ]; then
        outcome="NOT RUN for want of time"
    elif "$@" </dev/null; then
        outcome=ok
    else
        outcome="FAILED with status $?"
    fi
    echo "$outcome ($(($(date +%s) - before)) s): $*" | tee -a built/summary
}

# A job that hangs says where each PE is. The last job ends 455 seconds after the start at the latest.
job() {
    limit=$((start + 455 - $(date +%s)))
    [ "$limit" -lt "${LIMIT:-25}" ] || limit=${LIMIT:-25}
    timeout -k 5 $((limit + 15)) bin/oshrun --timeout "$limit" "$@"
}

build() { timeout 180 $nvcc "$@" -Iinclude -Llib -lshmem -o "built/$(basename "$1" .cu)"; }

run_all() {
    uname -srm
    for query in "${nvcc%% *} --version" nvidia-smi "nvidia-smi topo -m" "pgrep -a nvidia-cuda-mps"; do timeout 10 $query; done
    bin/farside info | sed '/^Variables/,$d' | tee built/info
    for file in tests/gpu/streams.cu tests/gpu/kernels.cu tests/gpu/overlaps.cu examples/*.cu; do try build "$file" & done
    try build tests/gpu/per_thread.cu -DCUDA_API_PER_THREAD_DEFAULT_STREAM=1
    wait

    # On one PE each case is a job of its own, so that one fault hides no other. The case "limits" makes mistakes on purpose.
    for case in "streams signal" "kernels store" "streams agent" "streams transfers" "streams cpu" "kernels triggers" "streams plans" \
        "streams collectives" "streams graphs" "kernels heap" "kernels device" "kernels statics" per_thread; do
        try job -n 1 built/$case
    done
    # Without MPS, PEs that share a GPU take turns at it, so only one PE's times mean much then.
    try job -n 1 built/jacobi "${STEPS:-2000}"
    try job -n 1 built/experts "${STEPS:-500}"
    for case in "streams free" "kernels free" "streams no_heap" "streams registered" "streams limits" overlaps; do try job -n 1 built/$case; done

    try job -n 2 built/gpu_and_cpu
    for nodes in 1 2; do
        if [ $nodes = 2 ] && ! grep -q '^Between nodes: *\(UCX\|libfabric\)' built/info; then
            echo "NOT RUN between nodes, for want of UCX and libfabric" | tee -a built/summary
            break
        fi
        try job -n 3 --virtual-nodes $nodes bin/streams
        try job -n 2 --virtual-nodes $nodes built/jacobi "${STEPS:-100}"
        try job -n 3 --virtual-nodes $nodes built/experts 3
        try job -n 3 --virtual-nodes $nodes built/overlaps
        for test in streams kernels; do (LIMIT=${LIMIT:-90} && try job -n 3 --virtual-nodes $nodes built/$test); done
    done
    echo "== Summary, after $(($(date +%s) - start)) s"
    cat built/summary
}

rm -rf built && mkdir built
run_all 2>&1 | tee report.txt
! grep -q '^FAILED\|want of time' built/summary
