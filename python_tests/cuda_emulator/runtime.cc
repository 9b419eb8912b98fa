// Memory, streams, events and graphs.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <utility>

// Tests set these through ctypes.
#pragma GCC visibility push(default)
extern "C" {
int64_t emulated_memory = int64_t(8) << 30, emulated_generation = 9, emulated_graphs_fail = 0;
int64_t emulated_failing_allocation = 0;  // counts down to the one that fails
}
#pragma GCC visibility pop

namespace emulator {

struct Stream {
  Graph pending;
};

struct Event {
  Stream* stream;
};

namespace {

constexpr size_t kAlignment = 256, kMostPoison = 1 << 20;
const size_t kPage = getpagesize();

struct Allocation {
  char* mapping;
  size_t mapped, bytes;
  bool pinned;
};

std::mutex mutex;
auto& allocations = *new std::map<const char*, Allocation, std::greater<>>;
int64_t used = 0;

size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

cudaError_t map(void** data, size_t bytes, bool pinned) {
  const std::lock_guard lock(mutex);
  if (emulated_failing_allocation && !--emulated_failing_allocation)
    return cudaErrorMemoryAllocation;
  if (!pinned && used + int64_t(bytes) > emulated_memory) return cudaErrorMemoryAllocation;
  const size_t mapped = rounded(bytes, kPage) + kPage;
  auto* mapping = static_cast<char*>(mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  mprotect(mapping + mapped - kPage, kPage, PROT_NONE);
  char* first = mapping + mapped - kPage - rounded(bytes, kAlignment);
  std::memset(first, 0xff, min(rounded(bytes, kAlignment), kMostPoison));
  allocations[first] = {mapping, mapped, bytes, pinned};
  used += pinned ? 0 : bytes;
  *data = first;
  return cudaSuccess;
}

}  // namespace

void enqueue(Stream* stream, Work work) {
  stream ? stream->pending.push_back(std::move(work)) : work();
}

bool is_on_device(const void* address) {
  const std::lock_guard lock(mutex);
  const auto found = allocations.lower_bound(static_cast<const char*>(address));
  return found != allocations.end() && address <= found->first + found->second.bytes;
}

// A word counts as a pointer if it points into mapped memory.
bool holds_host_pointer(const void* arguments, size_t bytes) {
  for (size_t i = 0; i + sizeof(uintptr_t) <= bytes; i += sizeof(uintptr_t)) {
    uintptr_t word;
    std::memcpy(&word, static_cast<const char*>(arguments) + i, sizeof word);
    if (word >> 44 == 0 || word >> 48 || is_on_device(reinterpret_cast<void*>(word))) continue;
    // Two sizes side by side can look like an address too, but one just past a multiple of 4 GiB.
    if (uint32_t(word) >> 20 == 0) continue;
    if (msync(reinterpret_cast<void*>(word / kPage * kPage), 1, MS_ASYNC) == 0) return true;
  }
  return false;
}

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) return "out of memory";
  if (status == cudaErrorIllegalAddress) return "it was given host memory";
  return status == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "invalid launch";
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = 0;
  return emulated_generation ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"emulated GPU", int(emulated_generation), 0, 2};  // small work fills it
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(mutex);
  *free = max<int64_t>(emulated_memory - used, 0);
  *total = emulated_memory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) { return map(data, bytes, false); }
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return map(data, bytes, true); }

cudaError_t cudaFree(void* data) {
  const std::lock_guard lock(mutex);
  const Allocation own = allocations.extract(static_cast<char*>(data)).mapped();
  used -= own.pinned ? 0 : own.bytes;
  munmap(own.mapping, own.mapped);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (is_on_device(to) + is_on_device(from) < (kind == cudaMemcpyDeviceToDevice ? 2 : 1))
    return cudaErrorIllegalAddress;
  enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new Stream;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  for (const Work& work : stream ? std::exchange(stream->pending, {}) : Graph{}) work();
  return cudaSuccess;
}

// Faiss's CPU indexes play its GPU indexes. They search at once, so their input must be ready.
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) {
  return cudaStreamSynchronize(event->stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new Event{};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Graph captured = std::exchange(stream->pending, {});
  *graph = emulated_graphs_fail ? nullptr : new Graph(std::move(captured));
  return *graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new Graph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Work& work : *executable) enqueue(stream, work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
