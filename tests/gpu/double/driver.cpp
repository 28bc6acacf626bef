/* A TEST DOUBLE of the CUDA driver, and of the few calls of the runtime that the tests make. No GPU is involved.
 *
 * A stream is a thread. The double aborts where the real driver would fail, or would make the host wait. It keeps these rules of CUDA's:
 * - cudaFree waits for every stream, and meanwhile no other thread gets into the driver.
 * - A device is in exclusive-process mode, so a process gets no second context.
 * - DOUBLE_GPUS is the number of devices, and those have no peer access.
 * - Stream 0 is the legacy default stream, and each thread has another one.
 * - A byte is registered once at most, and a copy lies in one registration.
 * - A graph freezes its arguments. While one is being captured, calls that wait or allocate are forbidden.
 *
 * With DOUBLE_OPAQUE set, the CPU cannot touch device memory, so no kernel but the library's own can run. */
#include "kernels.h"

#include <cuda.h>
#include <shmemx_cuda.cuh>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fcntl.h>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <vector>

#define MUST(condition) ((condition) ? (void)0 : (fputs("the driver's double: " #condition "\n", stderr), abort()))

namespace {

/* `bytes` is where the double itself finds the memory. */
struct Range {
    size_t len;
    char *bytes;
    int file, device = 0;
    bool is_device() const { return file >= 0; }
};

struct Exported {
    int process, file, device;
    size_t len;
};

struct State {
    /* `mutex` guards the other fields. `driver` is the lock that a call of the real driver would need. */
    std::mutex mutex, driver;
    std::condition_variable changed;
    std::map<CUdeviceptr, Range> ranges;
    std::vector<CUstream> streams;
    std::atomic<int> device{0}, captures{0};
} &state = *new State;

const CUcontext primary = reinterpret_cast<CUcontext>(1);
thread_local std::vector<CUcontext> contexts;
thread_local int runtime_device;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void enter_driver() { const std::lock_guard guard(state.driver); }
void must_not_capture() { MUST(!state.captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED); }

int gpus() { return getenv("DOUBLE_GPUS") ? atoi(getenv("DOUBLE_GPUS")) : 1; }

/* The registered range that holds all these bytes, from there on. Its `bytes` is null if there is none. */
Range find(CUdeviceptr address, size_t len) {
    const std::lock_guard guard(state.mutex);
    auto next = state.ranges.upper_bound(address);
    if (next == state.ranges.begin() || (--next, address + len > next->first + next->second.len)) return {0, nullptr, -1};
    return {len, next->second.bytes + (address - next->first), next->second.file, next->second.device};
}

CUresult enter(CUdeviceptr address, Range range) {
    const std::lock_guard guard(state.mutex);
    auto last = state.ranges.lower_bound(address + range.len);
    if (last != state.ranges.begin() && (--last, last->first + last->second.len > address)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    return state.ranges.emplace(address, range), CUDA_SUCCESS;
}

CUresult map(CUdeviceptr *address, int file, size_t len, int device) {
    void *bytes = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = CUdeviceptr(getenv("DOUBLE_OPAQUE") ? mmap(nullptr, len, PROT_NONE, MAP_SHARED, file, 0) : bytes);
    return enter(*address, {len, static_cast<char *>(bytes), file, device});
}

CUresult allocate(CUdeviceptr *address, size_t len, int device) {
    const int file = len > size_t(1) << 36 ? -1 : memfd_create("device", 0);
    return file < 0 || ftruncate(file, len) ? CUDA_ERROR_OUT_OF_MEMORY : map(address, file, len, device);
}

char *any_memory(const void *address, size_t len) {
    char *bytes = find(CUdeviceptr(address), len).bytes;
    MUST(bytes || len == 0 || !find(CUdeviceptr(address), 1).bytes);
    return bytes ? bytes : static_cast<char *>(const_cast<void *>(address));
}

std::atomic_ref<uint64_t> word_at(CUdeviceptr address) {
    MUST(find(address, 8).bytes && address % 8 == 0);
    return std::atomic_ref(*reinterpret_cast<uint64_t *>(find(address, 8).bytes));
}

} // namespace

/* The library's kernel reaches only pinned memory, and that of its own GPU. */
#define REACHES(T) \
    template <> T *farside_detail::at<T>(uintptr_t address) { \
        const Range range = find(address, sizeof(T)); \
        return MUST(range.bytes && (!range.is_device() || range.device == state.device)), reinterpret_cast<T *>(range.bytes); \
    }
REACHES(uint4) REACHES(uint64_t) REACHES(uint32_t) REACHES(char)
#include "../../../crates/farside-cuda/src/wait_kernel.cu"

/* The last copy of a graph to go destroys its user objects. */
struct CUgraph_st {
    std::vector<std::function<void()>> nodes;
    std::vector<std::shared_ptr<void>> objects;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUuserObject_st : std::shared_ptr<void> {};

/* Work stays in its queue until it is done. */
struct CUstream_st {
    std::deque<std::function<void()>> queue;
    CUgraph captured = nullptr;
    size_t id;

    CUstream_st() {
        const std::lock_guard guard(state.mutex);
        state.streams.push_back(this), id = state.streams.size();
        std::thread([this] {
            for (std::unique_lock guard(state.mutex);; state.changed.notify_all()) {
                state.changed.wait(guard, [&] { return !queue.empty(); });
                auto work = std::move(queue.front());
                guard.unlock(), work(), work = nullptr, guard.lock();
                queue.pop_front();
            }
        }).detach();
    }
};

namespace {

CUstream resolve(CUstream stream) {
    if (stream == CU_STREAM_PER_THREAD) {
        thread_local const CUstream own = new CUstream_st;
        return own;
    }
    static const CUstream legacy = new CUstream_st;
    return stream && stream != CU_STREAM_LEGACY ? stream : legacy;
}

CUresult push(CUstream stream, std::function<void()> work) {
    enter_driver();
    if ((stream = resolve(stream))->captured) return stream->captured->nodes.push_back(work), CUDA_SUCCESS;
    const std::lock_guard guard(state.mutex);
    stream->queue.push_back(work), state.changed.notify_all();
    return CUDA_SUCCESS;
}

/* Waits for one stream, or for all. */
CUresult drain(CUstream only) {
    must_not_capture(), MUST(!only || !only->captured);
    std::unique_lock guard(state.mutex);
    for (size_t i = 0; i < state.streams.size(); i++)
        if (!only || state.streams[i] == only) state.changed.wait(guard, [&] { return state.streams[i]->queue.empty(); });
    return CUDA_SUCCESS;
}

CUcontext current() { return enter_driver(), MUST(!contexts.empty()), contexts.back(); }

} // namespace

extern "C" {

CUresult cuInit(unsigned) { return gpus() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuGetErrorString(CUresult code, const char **text) {
    return *text = code == CUDA_ERROR_NO_DEVICE ? "no device" : code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "error", CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = gpus(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int len, CUdevice) { return snprintf(name, len, "test double"), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    *value = which == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM || which == CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
    return MUST(*value || which == CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED || which == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED), CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char *id, int len, CUdevice device) { return snprintf(id, len, "%d", device), CUDA_SUCCESS; }
CUresult cuDeviceGetByPCIBusId(CUdevice *device, const char *id) { return *device = atoi(id), CUDA_SUCCESS; }
CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute which, CUdevice, CUdevice) {
    return MUST(which == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED), *value = 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return state.device = device, *context = primary, CUDA_SUCCESS; }
CUresult cuCtxCreate_v2(CUcontext *, unsigned, CUdevice) { return CUDA_ERROR_DEVICE_UNAVAILABLE; }
CUresult cuCtxPushCurrent(CUcontext context) { return enter_driver(), contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = current(), contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return current(), *device = state.device, CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return current(), drain(nullptr); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t len) { return current(), must_not_capture(), allocate(address, len, state.device); }
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t len, CUstream) { return current(), allocate(address, len, state.device); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return MUST(current() && find(address, 1).is_device()), CUDA_SUCCESS; }
CUresult cuMemHostRegister(void *address, size_t len, unsigned flags) {
    MUST(current() && flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    const size_t skip = uintptr_t(address) % getpagesize();
    if (madvise(static_cast<char *>(address) - skip, len + skip, MADV_POPULATE_WRITE)) return CUDA_ERROR_INVALID_VALUE;
    return enter(CUdeviceptr(address), {len, static_cast<char *>(address), -1});
}
CUresult cuMemHostUnregister(void *address) {
    const std::lock_guard guard(state.mutex);
    return MUST(state.ranges.erase(CUdeviceptr(address))), CUDA_SUCCESS;
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr address) {
    const Range range = (enter_driver(), find(address, 1));
    const std::lock_guard guard(state.mutex);
    for (unsigned i = 0; i < count; i++) {
        if (which[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR || which[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) {
            const auto &[start, whole] = (MUST(range.bytes), *--state.ranges.upper_bound(address));
            *static_cast<size_t *>(values[i]) = which[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? whole.len : start;
            continue;
        } else if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
            *static_cast<int *>(values[i]) = range.device;
            continue;
        }
        MUST(which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE || which[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED);
        const bool has_type = range.bytes && which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        *static_cast<unsigned *>(values[i]) = has_type ? unsigned(range.is_device() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST) : 0;
    }
    return CUDA_SUCCESS;
}
/* It is for GPUDirect, which the double does not have. */
CUresult cuPointerSetAttribute(const void *, CUpointer_attribute, CUdeviceptr) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    const std::lock_guard guard(state.mutex);
    const Exported exported = {getpid(), state.ranges.at(address).file, state.device, state.ranges.at(address).len};
    return memcpy(handle, &exported, sizeof exported), CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    Exported exported;
    memcpy(&exported, &handle, sizeof exported);
    MUST(current() && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && exported.process != getpid());
    if (exported.device != state.device) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return map(address, open(("/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.file)).c_str(), O_RDWR), exported.len, exported.device);
}

/* In the program's context these queue behind every stream, as they may on a GPU. */
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t len) {
    return cuCtxSynchronize(), MUST(find(to, len).is_device()), memset(find(to, len).bytes, value, len), CUDA_SUCCESS;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t len) {
    return cuCtxSynchronize(), MUST(find(to, len).is_device()), memcpy(find(to, len).bytes, from, len), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr dest, CUdeviceptr source, size_t len, CUstream stream) {
    const Range to = find(dest, len), from = find(source, len);
    MUST(current() && to.bytes && from.bytes && (to.is_device() || from.is_device()));
    return push(stream, [=] { memmove(to.bytes, from.bytes, len); });
}
CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    MUST(current() == primary && flags == CU_STREAM_WRITE_VALUE_DEFAULT);
    return push(stream, [=, word = word_at(address)] { word.store(value); });
}
CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    MUST(current() == primary && (flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ));
    return push(stream, [=, word = word_at(address)] {
        while (flags == CU_STREAM_WAIT_VALUE_EQ ? word != value : int64_t(word - value) < 0) usleep(20);
    });
}
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
    return MUST(current() && flags == CU_STREAM_NON_BLOCKING), *stream = new CUstream_st, CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return MUST(*mode != CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), std::swap(capture_mode, *mode), CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule *, const void *image) { return MUST(current() && strstr(static_cast<const char *>(image), ".entry farside_wait(")), CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *, CUmodule, const char *name) { return MUST(!strcmp(name, "farside_wait")), CUDA_SUCCESS; }
/* It runs the library's kernel from its source, on two threads. */
CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned, CUstream stream, void **list, void **) {
    MUST(current() && blocks == 1 && threads <= 1024);
    wait_arguments wait = *static_cast<wait_arguments *>(list[0]);
    MUST(find(uintptr_t(wait.slot), 64).bytes && find(uintptr_t(wait.claimed), 8).is_device() && (!wait.epoch || find(uintptr_t(wait.epoch), 8).is_device()));
    for (uint64_t **word : {&wait.claimed, &wait.word, &wait.epoch, &wait.reached})
        if (*word) *word = farside_detail::at<uint64_t>(uintptr_t(*word));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(1), config.blockDim = dim3(2), config.stream = stream;
    return CUresult(cudaLaunchKernelEx(&config, farside_wait, wait));
}
CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) {
    const char *asked = getenv("CUDA_MODULE_LOADING");
    return *mode = asked && !strcmp(asked, "EAGER") ? CU_MODULE_EAGER_LOADING : CU_MODULE_LAZY_LOADING, CUDA_SUCCESS;
}
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) { return MUST(!resolve(stream)->captured), *id = resolve(stream)->id, CUDA_SUCCESS; }
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *, CUgraph *graph, const CUgraphNode **, size_t *) {
    return *status = (*graph = resolve(stream)->captured) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}
CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned count, unsigned flags) {
    return MUST(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC), *object = new CUuserObject_st{{data, destroy}}, CUDA_SUCCESS;
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    return MUST(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE), graph->objects.push_back(*object), delete object, CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) { return drain(resolve(stream)); }

const char *cudaGetErrorString(cudaError_t) { return "error"; }
cudaError_t cudaGetDeviceCount(int *count) { return (*count = gpus()) ? cudaSuccess : cudaErrorNoDevice; }
cudaError_t cudaSetDevice(int device) { return (runtime_device = device) < gpus() ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaMalloc(void **address, size_t len) { return must_not_capture(), cudaError_t(allocate(reinterpret_cast<CUdeviceptr *>(address), len, runtime_device)); }
cudaError_t cudaFree(void *) {
    const std::lock_guard guard(state.driver);
    return cudaError_t(drain(nullptr));
}
cudaError_t cudaHostRegister(void *address, size_t len, unsigned) { return cudaError_t(enter(CUdeviceptr(address), {len, static_cast<char *>(address), -1})); }
cudaError_t cudaHostUnregister(void *address) { return cudaError_t(cuMemHostUnregister(address)); }
cudaError_t cudaDeviceSynchronize() { return cudaError_t(drain(nullptr)); }
cudaError_t cudaMemset(void *to, int value, size_t len) { return drain(resolve(nullptr)), memset(any_memory(to, len), value, len), cudaSuccess; }
cudaError_t cudaMemcpy(void *to, const void *from, size_t len, cudaMemcpyKind) {
    return drain(resolve(nullptr)), memcpy(any_memory(to, len), any_memory(from, len), len), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return *stream = new CUstream_st, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaError_t(drain(resolve(stream))); }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    stream = resolve(stream);
    const std::lock_guard guard(state.mutex);
    return stream->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamQuery_ptsz(cudaStream_t stream) { return cudaStreamQuery(stream ? stream : cudaStreamPerThread); }
cudaError_t cudaStreamSynchronize_ptsz(cudaStream_t stream) { return cudaStreamSynchronize(stream ? stream : cudaStreamPerThread); }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) { return state.captures++, stream->captured = new CUgraph_st, cudaSuccess; }
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { return state.captures--, *graph = stream->captured, stream->captured = nullptr, cudaSuccess; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) { return *executable = new CUgraphExec_st{*graph}, cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return cudaError_t(push(stream, [graph = *executable] { for (const auto &node : graph.nodes) node(); }));
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t work, void *data) { return cudaError_t(push(stream, [=] { work(data); })); }
}
