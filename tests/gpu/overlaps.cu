/* Collectives on a stream whose dest overlaps their source. It has no kernel. */
#include "check.cuh"

/* LONG elements pass through the staging buffer in several pieces. */
constexpr long SHORT = 1000, LONG = 150000;
static cudaStream_t stream;

/* An alltoall from `shift` elements after dest. Returns whether it was accepted, in which case it was right. */
static bool exchanges(long *arena, long count, long shift) {
    long *dest = arena + 1, *source = dest + shift;
    std::vector<long> words(pes * count);
    for (long i = 0; i < pes * count; i++) words[i] = me * 1000000 + i;
    MUST(cudaMemcpy(source, words.data(), 8 * words.size(), cudaMemcpyDefault));
    MUST(cudaStreamSynchronize(nullptr));
    if (shmemx_long_alltoall_on_stream(SHMEM_TEAM_WORLD, dest, source, count, stream)) return false;
    MUST(cudaStreamSynchronize(stream));
    MUST(cudaMemcpy(words.data(), dest, 8 * words.size(), cudaMemcpyDefault));
    for (long i = 0; i < pes * count; i++) CHECK(words[i] == i / count * 1000000 + me * count + i % count);
    return true;
}

int main() {
    start(16 << 20);
    stream = new_stream();
    long *heap = zeros<long>((pes + 1) * LONG + 1), *device = device_zeros<long>((pes + 1) * LONG + 1);
    for (const long shift : {-1, 0, 1}) {
        CHECK(exchanges(heap, SHORT, shift) && exchanges(heap, LONG, shift) && exchanges(device, SHORT, shift));
        /* On one PE, a source above dest is read before it is overwritten. */
        CHECK(exchanges(device, LONG, shift) == (shift == 0 || (shift == 1 && pes == 1)));
    }
    CHECK(exchanges(device, LONG, LONG));
    return finish();
}
