/* The functions that -fsanitize=thread calls in place of atomic operations. Each does its operation
 * with sequential consistency, and counts as synchronisation whatever order the program has asked for. */
#include "../runs.h"

#define ORDER __attribute__((unused)) int
#define BEFORE farside_check_atomic_store_v1(word, sizeof *word, CALLER)
#define AFTER farside_check_atomic_load_v1(word, sizeof *word, CALLER)

#define UPDATE(bits, T, name, builtin) \
    T __tsan_atomic##bits##_##name(volatile T *word, T value, ORDER order) { \
        BEFORE; \
        const T old = builtin(word, value, __ATOMIC_SEQ_CST); \
        return AFTER, old; \
    }

#define COMPARE(bits, T, name) \
    int __tsan_atomic##bits##_compare_exchange_##name(volatile T *word, T *expected, T value, ORDER order, ORDER on_failure) { \
        BEFORE; \
        const int is_swapped = __atomic_compare_exchange_n(word, expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
        return AFTER, is_swapped; \
    }

#define ATOMICS(bits, T) \
    T __tsan_atomic##bits##_load(const volatile T *word, ORDER order) { \
        const T value = __atomic_load_n(word, __ATOMIC_SEQ_CST); \
        return AFTER, value; \
    } \
    void __tsan_atomic##bits##_store(volatile T *word, T value, ORDER order) { \
        BEFORE; \
        __atomic_store_n(word, value, __ATOMIC_SEQ_CST); \
    } \
    T __tsan_atomic##bits##_compare_exchange_val(volatile T *word, T expected, T value, ORDER order, ORDER on_failure) { \
        BEFORE; \
        __atomic_compare_exchange_n(word, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
        return AFTER, expected; \
    } \
    COMPARE(bits, T, strong) COMPARE(bits, T, weak) \
    UPDATE(bits, T, exchange, __atomic_exchange_n) UPDATE(bits, T, fetch_add, __atomic_fetch_add) \
    UPDATE(bits, T, fetch_sub, __atomic_fetch_sub) UPDATE(bits, T, fetch_and, __atomic_fetch_and) \
    UPDATE(bits, T, fetch_or, __atomic_fetch_or) UPDATE(bits, T, fetch_xor, __atomic_fetch_xor) \
    UPDATE(bits, T, fetch_nand, __atomic_fetch_nand)
