/* Random datatypes and every operator, checked against the host's MPI_Pack and MPI_Reduce_local. */
#include "check.h"
#include <complex.h>
#include <stdbool.h>

enum { BYTES = 1 << 18, TRIALS = 150 };
static char source[BYTES], before[BYTES], expected[BYTES], got[BYTES], packed[BYTES], other[BYTES];

static MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return extent;
}

static int size_of(MPI_Datatype type) {
    int size;
    MPI_Type_size(type, &size);
    return size;
}

/* Its elements never overlap, and lie within its extent from 0 on. */
static MPI_Datatype random_type(MPI_Datatype element, int depth) {
    MPI_Datatype made, padded, inner = depth > 0 ? random_type(element, depth - 1) : element, types[] = {inner, element, inner};
    const MPI_Aint step = extent_of(inner);
    const int n = 1 + draw(3), lens[] = {n, 1, 2}, starts[] = {7, 0, 3}, order = draw(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    const MPI_Aint places[] = {7 * step, 0, 3 * step};
    const int ways[] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC}, sizes[] = {3 + n, 5}, grid[] = {2, 2};
    const int kinds[] = {ways[draw(2)], MPI_DISTRIBUTE_CYCLIC}, blocks[] = {MPI_DISTRIBUTE_DFLT_DARG, 1 + draw(2)};
    switch (draw(MPI_VERSION >= 4 ? 14 : 11)) {
    case 0: MPI_Type_dup(inner, &made); break;
    case 1: MPI_Type_contiguous(n, inner, &made); break;
    case 2: MPI_Type_vector(3, n, n + draw(2), inner, &made); break;
    case 3: MPI_Type_create_hvector(2, n, 4 * step, inner, &made); break;
    case 4: MPI_Type_indexed(3, lens, starts, inner, &made); break;
    case 5: MPI_Type_create_hindexed(3, lens, places, inner, &made); break;
    case 6: MPI_Type_create_indexed_block(3, n, starts, inner, &made); break;
    case 7: MPI_Type_create_hindexed_block(3, n, places, inner, &made); break;
    case 8: MPI_Type_create_struct(3, lens, places, types, &made); break;
    case 9: MPI_Type_create_subarray(2, sizes, (int[]){n, 2}, (int[]){1, 2}, order, inner, &made); break;
#if MPI_VERSION >= 4
    case 11: MPI_Type_create_subarray_c(2, (MPI_Count[]){4, 3}, (MPI_Count[]){n, 2}, (MPI_Count[]){1, 0}, order, inner, &made); break;
    case 12: MPI_Type_create_darray_c(4, draw(4), 2, (MPI_Count[]){4, 5}, kinds, blocks, grid, order, inner, &made); break;
    case 13: MPI_Type_create_struct_c(3, (MPI_Count[]){n, 1, 2}, (MPI_Count[]){7 * step, 0, 3 * step}, types, &made); break;
#endif
    default: MPI_Type_create_darray(4, draw(4), 2, sizes, kinds, blocks, grid, order, inner, &made);
    }
    MPI_Aint lower, extent;
    MPI_Type_get_true_extent(made, &lower, &extent);
    const MPI_Aint unit = extent_of(element);
    MPI_Type_create_resized(made, 0, ((lower + extent + unit - 1) / unit + draw(2)) * unit, &padded);
    MPI_Type_commit(&padded), MPI_Type_free(&made);
    if (depth > 0) MPI_Type_free(&inner);
    return padded;
}

/* The expected result of a transfer, computed with the host's routines alone. */
static void move(void *to, int m, MPI_Datatype into, const void *from, int n, MPI_Datatype type) {
    int position = 0;
    MPI_Pack(from, n, type, packed, BYTES, &position, comm);
    position = 0;
    MPI_Unpack(packed, BYTES, &position, to, m, into, comm);
}

static void write_next(window w, const void *bytes, int len) {
    MPI_Put(bytes, len, MPI_BYTE, next, w.start[next], len, MPI_BYTE, w.win), MPI_Win_flush(next, w.win);
}

static void read_next(window w, int len) {
    MPI_Win_flush(next, w.win);
    MPI_Get(got, len, MPI_BYTE, next, w.start[next], len, MPI_BYTE, w.win), MPI_Win_flush(next, w.win);
}

static void random_transfers(window w) {
    const MPI_Datatype elements[] = {MPI_INT, MPI_UNSIGNED_CHAR, MPI_SHORT_INT, MPI_LONG_INT};
    static char left[BYTES], right[BYTES];
    for (int trial = 0; trial < TRIALS; trial++) {
        const int which = draw(4);
        MPI_Datatype element = elements[which], here = random_type(element, draw(3)), there = random_type(element, draw(3));
        const int size = size_of(element), n = size_of(there) / size, m = size_of(here) / size;
        const MPI_Aint mine = n * extent_of(here), theirs = m * extent_of(there);
        const MPI_Op op = which < 2 ? MPI_BXOR : MPI_MAXLOC;
        if (mine <= BYTES && theirs <= BYTES) {
            for (int i = 0; i < mine || i < theirs; i++) source[i] = draw(256), before[i] = draw(256);

            write_next(w, before, theirs);
            MPI_Put(source, n, here, next, w.start[next], m, there, w.win), read_next(w, theirs);
            move(memcpy(expected, before, theirs), m, there, source, n, here);
            CHECK(!memcmp(got, expected, theirs));

            write_next(w, before, theirs);
            MPI_Get(memset(got, 7, mine), n, here, next, w.start[next], m, there, w.win), MPI_Win_flush_local(next, w.win);
            move(memset(other, 7, mine), n, here, before, m, there);
            CHECK(!memcmp(got, other, mine));

            if (trial % 2) MPI_Accumulate(source, n, here, next, w.start[next], m, there, op, w.win);
            else MPI_Get_accumulate(source, n, here, memset(got, 7, mine), n, here, next, w.start[next], m, there, op, w.win);
            MPI_Win_flush(next, w.win);
            CHECK(!memcmp(got, other, mine));
            move(left, n * m, element, source, n, here), move(right, n * m, element, before, m, there);
            MPI_Reduce_local(left, right, n * m, element, op);
            move(memcpy(expected, before, theirs), m, there, right, n * m, element);
            read_next(w, theirs);
            CHECK(!memcmp(got, expected, theirs));
        }
        MPI_Type_free(&here), MPI_Type_free(&there);
    }
}

/* `value` is an element made of small random numbers, and `same` compares two. */
#define OPERATORS(type, datatype, value, same, ...) \
    for (size_t k = 0; k < sizeof(MPI_Op[]){__VA_ARGS__} / sizeof(MPI_Op); k++) { \
        const MPI_Op op = (MPI_Op[]){__VA_ARGS__}[k]; \
        type operand[41], old[41], fetched[41], *all = (void *)got; \
        for (int i = 0; i < 41; i++) operand[i] = value, old[i] = value; \
        write_next(w, old, sizeof old); \
        MPI_Get_accumulate(operand, 20, datatype, fetched, 20, datatype, next, w.start[next], 20, datatype, op, w.win); \
        MPI_Accumulate(operand + 20, 20, datatype, next, w.start[next] + 20 * sizeof(type), 20, datatype, op, w.win); \
        MPI_Fetch_and_op(operand + 40, fetched + 40, datatype, next, w.start[next] + 40 * sizeof(type), op, w.win); \
        read_next(w, sizeof old); \
        for (int i = 0; i < 41; i += i == 19 ? 21 : 1) { type a = fetched[i], b = old[i]; CHECK(same); } \
        for (int i = 0; i < 41; i++) { \
            type a = all[i], b = old[i]; \
            MPI_Reduce_local(operand + i, &b, 1, datatype, op); \
            CHECK(same); \
        } \
    }
#define ARITHMETIC MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX
#define LOGICAL MPI_LAND, MPI_LOR, MPI_LXOR
#define BITWISE MPI_BAND, MPI_BOR, MPI_BXOR
#define SIGNED(type, datatype) OPERATORS(type, datatype, draw(9) - 4, a == b, ARITHMETIC, LOGICAL, BITWISE)
/* Some hosts compare these types as signed, so large values cannot be checked against them. */
#define UNSIGNED(type, datatype) \
    OPERATORS(type, datatype, draw(9), a == b, ARITHMETIC, LOGICAL, BITWISE) { \
        const type small = 1, large = (type)-2; \
        write_next(w, &small, sizeof small); \
        MPI_Accumulate(&large, 1, datatype, next, w.start[next], 1, datatype, MPI_MAX, w.win), read_next(w, sizeof small); \
        CHECK(!memcmp(got, &large, sizeof large)); \
    }
#define REAL(type, datatype) OPERATORS(type, datatype, draw(9) / 4.0 - 1, a == b, ARITHMETIC)
#define COMPLEX(type, datatype) OPERATORS(type _Complex, datatype, draw(9) + draw(9) * I, a == b, MPI_SUM, MPI_PROD)
#define PAIR(first, second, datatype) { \
        typedef struct { first value; second index; } pair; \
        OPERATORS(pair, datatype, ((pair){draw(3) - 1, draw(9)}), a.value == b.value && a.index == b.index, MPI_MINLOC, MPI_MAXLOC) \
    }

static void operators(window w) {
    SIGNED(signed char, MPI_SIGNED_CHAR) SIGNED(short, MPI_SHORT) SIGNED(int, MPI_INT) SIGNED(long, MPI_LONG)
    SIGNED(long long, MPI_LONG_LONG) SIGNED(int8_t, MPI_INT8_T) SIGNED(int64_t, MPI_INT64_T)
    UNSIGNED(unsigned char, MPI_UNSIGNED_CHAR) UNSIGNED(uint16_t, MPI_UINT16_T) UNSIGNED(unsigned, MPI_UNSIGNED)
    UNSIGNED(unsigned long, MPI_UNSIGNED_LONG)
    REAL(float, MPI_FLOAT) REAL(double, MPI_DOUBLE) REAL(long double, MPI_LONG_DOUBLE) REAL(double, MPI_DOUBLE_PRECISION)
    COMPLEX(float, MPI_C_FLOAT_COMPLEX) COMPLEX(double, MPI_C_DOUBLE_COMPLEX) COMPLEX(long double, MPI_C_LONG_DOUBLE_COMPLEX)
    OPERATORS(bool, MPI_C_BOOL, draw(2), a == b, LOGICAL) OPERATORS(char, MPI_BYTE, draw(99), a == b, BITWISE)
    OPERATORS(MPI_Aint, MPI_AINT, draw(9) - 4, a == b, ARITHMETIC, BITWISE)
    PAIR(short, int, MPI_SHORT_INT) PAIR(int, int, MPI_2INT) PAIR(long, int, MPI_LONG_INT) PAIR(float, int, MPI_FLOAT_INT)
    PAIR(double, int, MPI_DOUBLE_INT) PAIR(long double, int, MPI_LONG_DOUBLE_INT) PAIR(double, double, MPI_2DOUBLE_PRECISION)
}

/* Absolute addresses, strides that go down, and an origin buffer that is shorter than the target's. */
static void odd_buffers(window w) {
    int first = 1, second = 2, four[] = {10, 20, 30, 40}, old[4];
    MPI_Aint places[2];
    MPI_Datatype scattered, downward;
    MPI_Get_address(&first, places), MPI_Get_address(&second, places + 1);
    MPI_Type_create_hindexed_block(2, 1, places, MPI_INT, &scattered), MPI_Type_commit(&scattered);
    MPI_Type_vector(2, 1, -2, MPI_INT, &downward), MPI_Type_commit(&downward);
    write_next(w, four, sizeof four);
    MPI_Put(MPI_BOTTOM, 1, scattered, next, w.start[next] + 12, 1, downward, w.win);
    MPI_Type_free(&scattered), MPI_Type_free(&downward), MPI_Win_flush(next, w.win);
    MPI_Get_accumulate(four, 1, MPI_INT, old, 4, MPI_INT, next, w.start[next], 4, MPI_INT, MPI_SUM, w.win), read_next(w, sizeof four);
    CHECK(!memcmp(old, (int[]){10, 2, 30, 1}, sizeof old) && !memcmp(got, (int[]){20, 2, 30, 1}, sizeof old));

    /* A struct member with no elements does not affect the element type. */
    MPI_Type_create_struct(2, (int[]){1, 0}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE}, &scattered), MPI_Type_commit(&scattered);
    MPI_Accumulate(four, 1, MPI_INT, next, w.start[next], 1, scattered, MPI_SUM, w.win), read_next(w, sizeof(int)), MPI_Type_free(&scattered);
    CHECK(!memcmp(got, (int[]){30}, sizeof(int)));
}

int main(void) {
    start();
    MPI_Type_set_name(MPI_DOUBLE, "INTENSITY");
    EACH_KIND(kind) {
        if (kind > DYNAMIC) break;
        window w = open_window(kind, BYTES);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, w.win);
        random_transfers(w), operators(w), odd_buffers(w);
        MPI_Win_unlock(next, w.win);
        close_window(w);
    }
    return finish();
}
