/* The library's only kernel. It waits for a word, and meanwhile does the copies that CPUs ask of this GPU.
 *
 * The library loads wait_kernel.ptx, so that building it needs no CUDA toolkit. `cargo xtask gpu-kernel` makes that file from this one. */
#include <shmemx_cuda.cuh>

/* The same as Arguments in wait_kernel.rs, which describes the fields. */
struct wait_arguments {
    farside_detail::copy_slot *slot;
    uint64_t *claimed, *word, value, is_equality, stride, *epoch, *reached;
};

extern "C" __global__ void farside_wait(wait_arguments wait) {
    using namespace farside_detail;
    const bool is_first = threadIdx.x == 0;
    if (is_first && wait.epoch) wait.value += wait.stride * (*wait.epoch)++;
    if (is_first && wait.reached) on_system<uint64_t>(*wait.reached).store(wait.epoch ? *wait.epoch : wait.value, release);
    const auto is_over = [&] {
        const uint64_t seen = on_system<uint64_t>(*wait.word).load(acquire);
        return wait.is_equality ? seen == wait.value : seen >= wait.value;
    };
    for (;;) {
        bool has_claimed = false;
        while (is_first && !is_over() && !(has_claimed = claim(wait.slot->requested, *wait.claimed))) farside_detail::pause();
        if (!__syncthreads_or(has_claimed)) return;
        serve(block_group(), *wait.slot);
    }
}
