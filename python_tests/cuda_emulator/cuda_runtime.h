// Stands in for CUDA, so that the tests can run csrc/cuda/ unchanged on the host.
//
// It is as unforgiving as it cheaply can be. Work waits in its stream until someone synchronises.
// Warps run as far apart as barriers allow, in an order that flips with each launch. New memory is
// poisoned and ends at a guard page. A host pointer among a kernel's arguments is an error.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __expf expf

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

extern constinit thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;
using std::max, std::min;

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInitializationError,
  cudaErrorInvalidConfiguration,
  cudaErrorIllegalAddress,
  cudaErrorNoDevice,
  cudaErrorInsufficientDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorNoKernelImageForDevice,
  cudaErrorStreamCaptureInvalidated,
};

enum cudaMemcpyKind { cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum { cudaStreamNonBlocking, cudaHostAllocMapped, cudaEventDisableTiming };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };

namespace emulator {

struct Stream;
struct Event;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

// The null stream runs its work at once.
void enqueue(Stream* stream, Work work);
bool is_on_device(const void* address);
bool holds_host_pointer(const void* arguments, size_t bytes);
void run_grid(const void* kernel, dim3 blocks, dim3 threads, const Work& thread);
// Every lane gives a value, and sees all 32.
const uint64_t* exchange(uint64_t value);
// PTX's mma.m16n8k16 on bfloat16, from this lane's registers: four of A, then two of B.
void mma(const uint32_t (&registers)[6], float (&sums)[4]);

}  // namespace emulator

using cudaStream_t = emulator::Stream*;
using cudaEvent_t = emulator::Event*;
using cudaGraph_t = emulator::Graph*;
using cudaGraphExec_t = emulator::Graph*;
constexpr cudaStream_t cudaStreamPerThread = nullptr;

struct cudaDeviceProp {
  const char* name;
  int major, minor, multiProcessorCount;
};

// Kernels always run in turn here.
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

template <class Op>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Op)) {
  attributes->ptxVersion = 80;
  return cudaSuccess;
}

void __syncthreads();
inline void __syncwarp() { emulator::exchange(0); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::exchange(value)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ flip);
}

inline unsigned __match_any_sync(unsigned, int value) {
  const uint64_t* values = emulator::exchange(value);
  unsigned same = 0;
  for (int lane = 0; lane < 32; ++lane) same |= unsigned(values[lane] == uint64_t(value)) << lane;
  return same;
}

inline unsigned __ballot_sync(unsigned mask, bool holds) {
  const unsigned same = __match_any_sync(mask, holds);
  return holds ? same : ~same;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline void __stcs(float4* address, float4 value) { *address = value; }

template <class Op>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Op), const Op& op) {
  const dim3 blocks = config->gridDim, threads = config->blockDim;
  if (!blocks.x || !blocks.y || blocks.y > 65535 || threads.x > 1024)
    return cudaErrorInvalidConfiguration;
  // On the null stream, tests pass host arrays as if they were a GPU library's.
  if (config->stream && emulator::holds_host_pointer(&op, sizeof op))
    return cudaErrorIllegalAddress;
  emulator::enqueue(config->stream, [=] {
    emulator::run_grid(reinterpret_cast<void*>(kernel), blocks, threads, [&] { kernel(op); });
  });
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t status);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* gpu);
inline cudaError_t cudaSetDevice(int gpu) { return gpu ? cudaErrorNoDevice : cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned flags);
inline cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
