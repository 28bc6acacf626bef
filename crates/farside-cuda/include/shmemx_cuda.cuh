/* Communication from a running kernel. It needs C++17 and compute capability 7.0. See docs/gpu.md.
 *
 * A kernel uses loads and stores for memory that the GPU can address. For other memory it writes a
 * request into a ring, which the PE's agent serves. The ring's protocol is described in the
 * engine's `sync/request_ring`. Programs compile these layouts in, so the layouts never change. */
#ifndef FARSIDE_SHMEMX_CUDA_CUH
#define FARSIDE_SHMEMX_CUDA_CUH

#include "shmemx.h"

#include <cuda/atomic>
#include <type_traits>

/* Who is to see a thread's writes: its block, its GPU, the PEs and CPUs of its node, or all PEs. */
enum class shmemx_scope { block, device, node, job };

namespace farside_detail {

constexpr auto relaxed = cuda::std::memory_order_relaxed, acquire = cuda::std::memory_order_acquire,
               release = cuda::std::memory_order_release;

template <class T> using on_device = cuda::atomic_ref<T, cuda::thread_scope_device>;
template <class T> using on_system = cuda::atomic_ref<T, cuda::thread_scope_system>;

/* Keeps a parameter out of the deduction of `T`. */
template <class T> using same = typename std::enable_if<true, T>::type;

/* Calls `work` with an atomic view of `word` at the narrowest scope that covers `scope`. */
template <class T, class Work> __device__ __forceinline__ auto at_scope(T &word, shmemx_scope scope, Work work) {
    if (scope == shmemx_scope::block) return work(cuda::atomic_ref<T, cuda::thread_scope_block>(word));
    return scope == shmemx_scope::device ? work(on_device<T>(word)) : work(on_system<T>(word));
}

__device__ inline void pause() { __nanosleep(32); }

/* The threads that make a call together. The methods are those of CUDA's cooperative groups. */
struct thread_group {
    __device__ unsigned thread_rank() const { return 0; }
    __device__ unsigned size() const { return 1; }
    __device__ void sync() const {}
};

struct block_group {
    __device__ unsigned thread_rank() const { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
    __device__ unsigned size() const { return blockDim.x * blockDim.y * blockDim.z; }
    __device__ void sync() const { __syncthreads(); }
};

/* A block's last warp may have fewer than 32 threads. */
struct warp_group {
    __device__ unsigned thread_rank() const { return block_group().thread_rank() % 32; }
    __device__ unsigned size() const {
        const unsigned left = block_group().size() - block_group().thread_rank() / 32 * 32;
        return left < 32 ? left : 32;
    }
    __device__ void sync() const { __syncwarp(0xffffffffu >> (32 - size())); }
};

/* Where this GPU sees one PE's symmetric heap and device heap (`arena`), or 0 if it cannot reach
 * that heap, and whether this GPU's atomics work on that device heap. */
struct peer {
    uintptr_t heap, arena, has_atomics;
};

/* One request in the ring. `data` holds a put's payload, or the reply. */
struct alignas(64) slot {
    uint64_t state, kind;
    int64_t pe;
    uint64_t address, len, value, expected;
    alignas(64) unsigned char data[448];
};

constexpr uint64_t ring_slots = 1024;
enum kind : uint64_t { put = 1, get, nothing, fence, quiet, load, store, swap, add, bit_and, bit_or, bit_xor, compare_swap };
/* Flags of a kind: the kernel waits for a reply; the request follows earlier writes to its PE. */
constexpr uint64_t answered = 0x100, ordered = 0x200;

template <class T> __device__ void copy(T *dest, const T *source, size_t first, size_t count, size_t stride) {
    for (size_t i = first; i < count; i += stride) dest[i] = source[i];
}

/* A request that a CPU makes of this GPU, in pinned memory. The engine's `staging` describes the protocol. */
struct copy_slot {
    /* The numbers of the last request, of the last that has waited long, and of the last that is done. */
    uint64_t requested, overdue, done;
    /* A copy. If `from` is 0 it is an atomic of this `kind` at `to` instead, which leaves the word's old value in `value`. */
    uintptr_t to, from;
    uint64_t len, kind, value, expected;
};

template <class T> __device__ T *at(uintptr_t address) { return reinterpret_cast<T *>(address); }

/* Returns whether this thread is the first to claim the request whose number is in `asked`. */
__device__ inline bool claim(uint64_t &asked, uint64_t &claimed) {
    const uint64_t number = on_system<uint64_t>(asked).load(acquire);
    uint64_t before = on_device<uint64_t>(claimed).load(relaxed);
    return before + 1 == number && on_device<uint64_t>(claimed).compare_exchange_strong(before, number, relaxed);
}

/* Does a request that has been claimed. A copy uses the widest accesses that it can, so it does not tear an aligned word. */
template <class Group> __device__ void serve(Group group, copy_slot &slot) {
    const uintptr_t to = slot.to, from = slot.from, len = slot.len, all = to | from | len;
    const auto copy_as = [&](auto unit) { copy(at<decltype(unit)>(to), at<decltype(unit)>(from), group.thread_rank(), len / sizeof unit, group.size()); };
    const auto update_as = [&](auto value) {
        const on_system<decltype(value)> word(*at<decltype(value)>(to));
        decltype(value) held = slot.expected;
        switch (slot.kind) {
        case swap: held = word.exchange(value, relaxed); break;
        case add: held = word.fetch_add(value, relaxed); break;
        case bit_and: held = word.fetch_and(value, relaxed); break;
        case bit_or: held = word.fetch_or(value, relaxed); break;
        case bit_xor: held = word.fetch_xor(value, relaxed); break;
        default: word.compare_exchange_strong(held, value, relaxed);
        }
        slot.value = held;
    };
    if (from) all % 16 == 0 ? copy_as(uint4()) : all % 8 == 0 ? copy_as(uint64_t()) : all % 4 == 0 ? copy_as(uint32_t()) : copy_as(char());
    else if (group.thread_rank() == 0) len == 4 ? update_as(uint32_t(slot.value)) : update_as(slot.value);
    group.sync();
    if (group.thread_rank() == 0) on_system<uint64_t>(slot.done).store(slot.requested, release);
}

/* A waiting thread does a request that no other kernel has got to, since its own wait may depend on that request. */
__device__ __attribute__((noinline)) inline void serve_overdue(copy_slot &slot, uint64_t &claimed) {
    if (claim(slot.overdue, claimed)) serve(thread_group(), slot);
}

template <class T> __device__ uint64_t bits(T value) {
    uint64_t word = 0;
    memcpy(&word, &value, sizeof value);
    return word;
}

} // namespace farside_detail

/* Fires a plan. Get it from shmemx_plan_trigger, and pass it to a kernel by value. */
struct shmemx_trigger {
    /* Counts this thread as one arrival. The plan sees what the thread has written. No thread may
     * arrive for a run before all have arrived for the previous run. */
    __device__ void arrive() const {
        const uint64_t count = farside_detail::on_device<uint64_t>(counters[0]).fetch_add(1, cuda::std::memory_order_acq_rel) + 1;
        if (count % arrivals != 0) return;
        /* The signal is stored, not added to, so the previous run's store must come first. */
        while (farside_detail::on_device<uint64_t>(counters[1]).load(farside_detail::acquire) != count / arrivals - 1) farside_detail::pause();
        farside_detail::on_system<uint64_t>(*signal).store(base + count / arrivals, farside_detail::release);
        farside_detail::on_device<uint64_t>(counters[1]).store(count / arrivals, farside_detail::release);
    }

    /* All threads of the warp or the block call these, and count as one arrival. */
    __device__ void arrive_warp() const { arrive_as(farside_detail::warp_group()); }
    __device__ void arrive_block() const { arrive_as(farside_detail::block_group()); }

  private:
    template <class Group> __device__ void arrive_as(Group group) const {
        group.sync();
        if (group.thread_rank() == 0) arrive();
    }

    uint64_t *counters, *signal, arrivals, base;
    uint64_t reserved[2];
};

/* A kernel's handle for communication. Get it from shmemx_cuda_device, and pass it by value. Each
 * method does what the CPU's routine of the same name does. A local buffer must be in memory that
 * the GPU can address. */
struct shmemx_device {
    __device__ int my_pe() const { return me; }
    __device__ int n_pes() const { return pes; }

    /* Where this GPU can load and store `count` elements of `pe`, or null. */
    template <class T> __device__ T *ptr(T *address, int pe, size_t count = 1) const {
        if (unsigned(pe) >= unsigned(pes)) return nullptr;
        const bool is_device = is_in_arena(address);
        const uintptr_t offset = uintptr_t(address) - (is_device ? arena : heap), room = is_device ? arena_len : pinned;
        const uintptr_t base = is_device ? peers[pe].arena : peers[pe].heap;
        return base && offset < room && count <= (room - offset) / sizeof(T) ? reinterpret_cast<T *>(base + offset) : nullptr;
    }

    /* An element of 4 or 8 bytes that the GPU can address is moved in one access. */
    template <class T> __device__ void p(T *dest, farside_detail::same<T> value, int pe) const {
        if constexpr (is_word<T>)
            if (T *there = ptr(dest, pe)) return farside_detail::on_system<T>(*there).store(value, farside_detail::relaxed);
        put(dest, &value, 1, pe);
    }

    template <class T> __device__ T g(const T *source, int pe) const {
        if constexpr (is_word<T>)
            if (T *there = ptr(const_cast<T *>(source), pe)) return farside_detail::on_system<T>(*there).load(farside_detail::acquire);
        T value;
        get(&value, source, 1, pe);
        return value;
    }

/* All threads of the warp or the block call the _warp and _block forms, with the same arguments. */
#define FARSIDE_FORMS(suffix, group) \
    template <class T> __device__ void put##suffix(T *dest, const T *source, size_t count, int pe) const { \
        put_as(group, dest, source, count, pe); \
    } \
    template <class T> __device__ void get##suffix(T *dest, const T *source, size_t count, int pe) const { \
        get_as(group, dest, source, count, pe); \
    } \
    template <class T> \
    __device__ void put_signal##suffix(T *dest, const T *source, size_t count, uint64_t *sig_addr, uint64_t value, int sig_op, int pe) const { \
        const bool is_direct = put_as(group, dest, source, count, pe); \
        if (group.thread_rank() == 0) signal_after_put(is_direct, sig_addr, value, sig_op, pe); \
    } \
    __device__ void fence##suffix(shmemx_scope scope = shmemx_scope::job) const { \
        as_one(group, [&] { order(scope); }); \
    } \
    __device__ void quiet##suffix() const { \
        as_one(group, [&] { complete(); }); \
    } \
    template <class T> \
    __device__ void wait_until##suffix(T *ivar, int cmp, farside_detail::same<T> value, shmemx_scope scope = shmemx_scope::job) const { \
        as_one(group, [&] { watch(ivar, cmp, value, scope); }); \
    }
    FARSIDE_FORMS(, farside_detail::thread_group())
    FARSIDE_FORMS(_warp, farside_detail::warp_group())
    FARSIDE_FORMS(_block, farside_detail::block_group())
#undef FARSIDE_FORMS

    /* Changes a signal, without ordering it after any other write. */
    __device__ void signal_op(uint64_t *sig_addr, uint64_t value, int sig_op, int pe) const {
        change(sig_addr, value, sig_op, pe, shmemx_scope::job, farside_detail::relaxed);
    }

    /* Changes a signal. An observer in `scope` that sees it also sees this thread's earlier writes. */
    __device__ void signal(uint64_t *sig_addr, uint64_t value, int sig_op, int pe, shmemx_scope scope) const {
        if (scope >= shmemx_scope::node) settle(scope == shmemx_scope::node ? farside_detail::nothing : farside_detail::fence);
        change(sig_addr, value, sig_op, pe, scope, farside_detail::release);
    }

    __device__ uint64_t signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t value, shmemx_scope scope = shmemx_scope::job) const {
        return watch(sig_addr, cmp, value, scope);
    }

    template <class T> __device__ T atomic_fetch(const T *source, int pe) const {
        T *there = ptr(const_cast<T *>(source), pe);
        return there ? farside_detail::on_system<T>(*there).load(farside_detail::acquire) : remote(farside_detail::load | farside_detail::answered, source, T(), pe);
    }

    template <class T> __device__ void atomic_set(T *dest, farside_detail::same<T> value, int pe) const {
        if (T *there = ptr(dest, pe)) farside_detail::on_system<T>(*there).store(value, farside_detail::relaxed);
        else remote(farside_detail::store, dest, value, pe);
    }

    template <class T> __device__ T atomic_swap(T *dest, farside_detail::same<T> value, int pe) const {
        T *there = native(dest, pe);
        return there ? farside_detail::on_system<T>(*there).exchange(value, farside_detail::acquire) : remote(farside_detail::swap | farside_detail::answered, dest, value, pe);
    }

    template <class T> __device__ T atomic_compare_swap(T *dest, farside_detail::same<T> cond, farside_detail::same<T> value, int pe) const {
        static_assert(std::is_integral<T>::value, "it takes an integer");
        T *there = native(dest, pe);
        if (!there) return remote(farside_detail::compare_swap | farside_detail::answered, dest, value, pe, cond);
        farside_detail::on_system<T>(*there).compare_exchange_strong(cond, value, farside_detail::acquire);
        return cond;
    }

#define FARSIDE_UPDATE(name, kind) \
    template <class T> __device__ T atomic_fetch_##name(T *dest, farside_detail::same<T> value, int pe) const { \
        static_assert(std::is_integral<T>::value, "it takes an integer"); \
        T *there = native(dest, pe); \
        return there ? farside_detail::on_system<T>(*there).fetch_##name(value, farside_detail::acquire) : remote(kind | farside_detail::answered, dest, value, pe); \
    } \
    template <class T> __device__ void atomic_##name(T *dest, farside_detail::same<T> value, int pe) const { \
        static_assert(std::is_integral<T>::value, "it takes an integer"); \
        if (T *there = native(dest, pe)) farside_detail::on_system<T>(*there).fetch_##name(value, farside_detail::relaxed); \
        else remote(kind, dest, value, pe); \
    }
    FARSIDE_UPDATE(add, farside_detail::add)
    FARSIDE_UPDATE(and, farside_detail::bit_and)
    FARSIDE_UPDATE(or, farside_detail::bit_or)
    FARSIDE_UPDATE(xor, farside_detail::bit_xor)
#undef FARSIDE_UPDATE

  private:
    template <class T> static constexpr bool is_word = std::is_arithmetic<T>::value && (sizeof(T) == 4 || sizeof(T) == 8);

    __device__ bool is_in_arena(const void *address) const { return uintptr_t(address) - arena < arena_len; }

    /* The address at which the GPU's own atomics can update a word, or null. That excludes the
     * CPU's memory, where the GPU's atomics may not be atomic with respect to the CPU's. */
    template <class T> __device__ T *native(T *address, int pe) const {
        T *there = is_in_arena(address) ? ptr(address, pe) : nullptr;
        return there && peers[pe].has_atomics ? there : nullptr;
    }

    __device__ void idle(unsigned spins) const {
        farside_detail::pause();
        if (spins % 64 == 0) farside_detail::serve_overdue(*copies, counters[4]);
    }

    /* Sends a request to the agent, and returns its ticket. `before` fills the slot's data, and
     * `after` reads the reply. The engine's loom model of the ring mirrors these steps. */
    template <class Before, class After>
    __device__ uint64_t ask(uint64_t kind, const void *address, size_t len, int pe, Before before, After after) const {
        const uint64_t ticket = farside_detail::on_device<uint64_t>(counters[0]).fetch_add(1, farside_detail::relaxed);
        farside_detail::slot &slot = ring[ticket % farside_detail::ring_slots];
        const farside_detail::on_system<uint64_t> state(slot.state);
        for (unsigned spins = 1; state.load(farside_detail::acquire) != 4 * ticket; spins++) idle(spins);
        slot.kind = kind, slot.pe = pe, slot.address = uintptr_t(address), slot.len = len;
        before(slot);
        state.store(4 * ticket + 1, farside_detail::release);
        if (kind & farside_detail::answered) {
            for (unsigned spins = 1; state.load(farside_detail::acquire) != 4 * ticket + 2; spins++) idle(spins);
            after(slot);
            state.store(4 * (ticket + farside_detail::ring_slots), farside_detail::release);
        }
        return ticket;
    }

    template <class T> __device__ T remote(uint64_t kind, const T *word, T value, int pe, T expected = T()) const {
        static_assert(is_word<T>, "it takes a number of 4 or 8 bytes");
        ask(kind, word, sizeof(T), pe, [&](farside_detail::slot &slot) { slot.value = farside_detail::bits(value), slot.expected = farside_detail::bits(expected); },
            [&](farside_detail::slot &slot) { value = *reinterpret_cast<T *>(slot.data); });
        return value;
    }

    /* Each thread takes its share of the slots that `count` elements need. */
    template <class Group, class T, class Each> __device__ void by_slots(Group group, const T *, size_t count, Each each) const {
        static_assert(std::is_trivially_copyable<T>::value && sizeof(T) <= 448 && alignof(T) <= 64, "it takes plain data of up to 448 bytes");
        const size_t most = sizeof(farside_detail::slot::data) / sizeof(T);
        for (size_t i = group.thread_rank() * most; i < count; i += group.size() * most) each(i, count - i < most ? count - i : most);
    }

    /* Returns true if the put did not go through the ring. */
    template <class Group, class T> __device__ bool put_as(Group group, T *dest, const T *source, size_t count, int pe) const {
        T *there = ptr(dest, pe, count);
        group.sync();
        if (there) farside_detail::copy(there, source, group.thread_rank(), count, group.size());
        else by_slots(group, source, count, [&](size_t i, size_t n) {
            ask(farside_detail::put, dest + i, n * sizeof(T), pe, [&](farside_detail::slot &slot) { farside_detail::copy(reinterpret_cast<T *>(slot.data), source + i, 0, n, 1); },
                [](farside_detail::slot &) {});
        });
        group.sync();
        return there || count == 0;
    }

    template <class Group, class T> __device__ void get_as(Group group, T *dest, const T *source, size_t count, int pe) const {
        const T *there = ptr(source, pe, count);
        group.sync();
        if (there) farside_detail::copy(dest, there, group.thread_rank(), count, group.size());
        else by_slots(group, source, count, [&](size_t i, size_t n) {
            ask(farside_detail::get | farside_detail::answered, source + i, n * sizeof(T), pe, [](farside_detail::slot &) {},
                [&](farside_detail::slot &slot) { farside_detail::copy(dest + i, reinterpret_cast<const T *>(slot.data), 0, n, 1); });
        });
        group.sync();
    }

    template <class Group, class Work> __device__ void as_one(Group group, Work work) const {
        group.sync();
        if (group.thread_rank() == 0) work();
        group.sync();
    }

    /* Has the agent do `nothing`, a `fence` or a `quiet` after all of this GPU's requests so far,
     * and waits for that. It is skipped if one at least as strong already covers those requests. */
    __device__ void settle(farside_detail::kind kind) const {
        const uint64_t tickets = farside_detail::on_device<uint64_t>(counters[0]).load(farside_detail::relaxed), level = 1 + kind - farside_detail::nothing;
        if (farside_detail::on_device<uint64_t>(counters[level]).load(farside_detail::acquire) >= tickets) return;
        const uint64_t ticket = ask(kind | farside_detail::answered, nullptr, 0, me, [](farside_detail::slot &) {}, [](farside_detail::slot &) {});
        for (uint64_t lower = 1; lower <= level; lower++) farside_detail::on_device<uint64_t>(counters[lower]).fetch_max(ticket + 1, farside_detail::release);
    }

    __device__ __forceinline__ void order(shmemx_scope scope) const {
        constexpr auto both = cuda::std::memory_order_acq_rel;
        if (scope == shmemx_scope::block) return cuda::atomic_thread_fence(both, cuda::thread_scope_block);
        if (scope == shmemx_scope::device) return cuda::atomic_thread_fence(both, cuda::thread_scope_device);
        settle(scope == shmemx_scope::node ? farside_detail::nothing : farside_detail::fence);
        cuda::atomic_thread_fence(both, cuda::thread_scope_system);
    }

    __device__ void complete() const {
        settle(farside_detail::quiet);
        cuda::atomic_thread_fence(cuda::std::memory_order_seq_cst, cuda::thread_scope_system);
    }

    /* A bad sig_op or cmp is kind 0, which the agent reports. */
    static __device__ uint64_t kind_of(int sig_op) {
        return sig_op == SHMEM_SIGNAL_SET ? uint64_t(farside_detail::store) : sig_op == SHMEM_SIGNAL_ADD ? uint64_t(farside_detail::add) : 0;
    }

    __device__ __forceinline__ void change(uint64_t *word, uint64_t value, int sig_op, int pe, shmemx_scope scope, cuda::std::memory_order order) const {
        const uint64_t kind = kind_of(sig_op);
        uint64_t *there = kind == farside_detail::store ? ptr(word, pe) : kind == farside_detail::add ? native(word, pe) : nullptr;
        if (!there) remote(kind, word, value, pe);
        else if (kind == farside_detail::store) farside_detail::at_scope(*there, scope, [&](auto atomic) { atomic.store(value, order); });
        else farside_detail::at_scope(*there, scope, [&](auto atomic) { atomic.fetch_add(value, order); });
    }

    __device__ void signal_after_put(bool is_direct, uint64_t *word, uint64_t value, int sig_op, int pe) const {
        if (is_direct) change(word, value, sig_op, pe, shmemx_scope::job, farside_detail::release);
        else if (is_in_arena(word)) signal(word, value, sig_op, pe, shmemx_scope::job);
        else remote(kind_of(sig_op) | farside_detail::ordered, word, value, pe);
    }

    template <class T> __device__ __forceinline__ T watch(T *ivar, int cmp, T value, shmemx_scope scope) const {
        if (cmp < SHMEM_CMP_EQ || cmp > SHMEM_CMP_LE) remote(0, ivar, value, me);
        T *const here = ptr(ivar, me);
        for (unsigned spins = 1;; idle(spins++)) {
            const T seen = here ? farside_detail::at_scope(*here, scope, [](auto atomic) { return atomic.load(farside_detail::acquire); })
                                : remote(farside_detail::load | farside_detail::answered, ivar, value, me);
            if (cmp == SHMEM_CMP_EQ ? seen == value : cmp == SHMEM_CMP_NE ? seen != value : cmp == SHMEM_CMP_GT ? seen > value
                : cmp == SHMEM_CMP_GE ? seen >= value : cmp == SHMEM_CMP_LT ? seen < value : seen <= value)
                return seen;
        }
    }

    int me, pes;
    uintptr_t heap, pinned, arena, arena_len;
    const farside_detail::peer *peers;
    /* How many tickets have been drawn, followed by how many of them `settle` has covered with
     * `nothing`, with `fence` and with `quiet`, and then by the last request of `copies` that has been claimed. */
    uint64_t *counters;
    farside_detail::slot *ring;
    farside_detail::copy_slot *copies;
    uint64_t reserved[3];
};

#endif
