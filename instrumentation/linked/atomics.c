/* Atomics of up to 8 bytes, and fences. */
#include "atomics.h"

ATOMICS(8, uint8_t) ATOMICS(16, uint16_t) ATOMICS(32, uint32_t) ATOMICS(64, uint64_t)

void __tsan_atomic_thread_fence(ORDER order) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(ORDER order) { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
