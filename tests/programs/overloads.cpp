// The generic names, and complex numbers of both kinds, from C++.
extern "C" {
#include <shmem.h>
}
#include "check.h"
#include <complex>
#include <shmemx.h>

template <class T> static void moves() {
    static T words[2];
    shmem_p(words, T(3), next);
    shmem_barrier_all();
    shmem_get(SHMEM_CTX_DEFAULT, words + 1, words, 1, next);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, words + 1, words + 1, 1);
    CHECK(shmem_g(words, next) == 3 && words[1] == T(3 * pes));
}

int main() {
    start();
    moves<char>(), moves<int8_t>(), moves<size_t>(), moves<long long>(), moves<long double>();

    static long word;
    static uint64_t signal;
    CHECK(shmem_swap(&word, 2, next) == 0);
    shmem_wait_until(&word, SHMEM_CMP_EQ, 2);
    shmem_signal_add(SHMEM_CTX_DEFAULT, &signal, 1, next);
    shmem_wait_until(&signal, SHMEM_CMP_EQ, 1);
    CHECK(shmem_sync(SHMEM_TEAM_WORLD) == 0);

    static std::complex<double> z(1, 2);
    static std::complex<float> w(0, 1);
    static farside_complexd_t c = 2;
    shmem_complexd_sum_reduce(SHMEM_TEAM_WORLD, &z, &z, 1);
    shmem_sum_inscan(SHMEM_TEAM_WORLD, &w, &w, 1);
    shmem_complexd_prod_reduce(SHMEM_TEAM_WORLD, &c, &c, 1);
    CHECK(z == std::complex<double>(pes, 2 * pes) && w.imag() == me + 1 && c == double(1 << pes));

    shmem_req_h requests[3];
    shmemx_plan_t plan;
    shmemx_plan_create(SHMEM_TEAM_WORLD, &plan);
    shmemx_plan_sum_reduce_local(plan, &z, &z, 1);
    shmemx_plan_start(plan, 1, &requests[0]);
    shmemx_sum_reduce_nb(SHMEM_TEAM_WORLD, &word, &word, 1, &requests[1]);
    shmem_sync_nb(SHMEM_TEAM_WORLD, &requests[2]);
    CHECK(shmemx_req_wait_all(requests, 3) == 0 && z.real() == 2 * pes && word == 2 * pes);
    return finish();
}
