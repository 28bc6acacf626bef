// Every PE has unflushed output in C++'s own buffers when the last PE ends the job.
#include <iostream>
#include <shmem.h>
#include <unistd.h>

int main() {
    std::ios::sync_with_stdio(false);
    shmem_init();
    std::cout << "cout\n";
    std::clog << "clog\n";
    std::wcout << L"wcout\n";
    shmem_barrier_all();
    if (shmem_my_pe() == shmem_n_pes() - 1) shmem_global_exit(0);
    for (;;) pause();
}
