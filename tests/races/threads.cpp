// A thread of the C++ library gets into a vector. With an argument, the main thread waits for that before it copies the vector.
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <shmem.h>
#include <thread>
#include <vector>

static long data[8];

int main(int argc, char **) {
    int provided;
    shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided);
    std::vector<long> got(8, 1), copy(8);
    std::mutex mutex;
    std::condition_variable changed;
    bool is_done = false;
    std::thread thread([&] {
        shmem_long_get(got.data(), data, 8, 0);
        std::lock_guard<std::mutex> guard(mutex);
        is_done = true, changed.notify_one();
    });
    if (std::unique_lock<std::mutex> lock(mutex, std::defer_lock); argc > 1) lock.lock(), changed.wait(lock, [&] { return is_done; });
    copy = got;
    thread.join();
    shmem_finalize();
    return std::accumulate(copy.begin(), copy.end(), 0);
}
