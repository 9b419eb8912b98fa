#include "cuda/runtime.h"

namespace knnmt::cuda {
namespace {

constexpr int kOldestGeneration = 8;  // the first with bfloat16

std::string way_out(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "Free some GPU memory, lower KNNMT_CUDA_ROWS, or use the device cpu.";
    case cudaErrorNoDevice:
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return "This build needs an NVIDIA GPU with a driver for CUDA " +
             std::to_string(CUDART_VERSION / 1000) + ". Without them, use the device cpu.";
    case cudaErrorNoKernelImageForDevice:
      return "Reinstall knnmt with CUDAARCHS set for this card, or use the device cpu.";
    case cudaErrorInitializationError:
      return "CUDA does not survive a fork: start worker processes with spawn.";
    default:
      return "Restart the program, or use the device cpu.";
  }
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, where the context has survived
  throw DeviceError(std::string("CUDA cannot ") + doing + ": " + cudaGetErrorString(status) + ". " +
                    way_out(status));
}

OnGpu::OnGpu(int gpu) : gpu_(gpu) {
  check(cudaGetDevice(&previous_), "find a GPU");
  check(cudaSetDevice(gpu), "open the GPU");
}

OnGpu::~OnGpu() {
  if (previous_ != gpu_) cudaSetDevice(previous_);
}

GpuFacts inspect_gpu() {
  const OnGpu on_gpu;
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, 0), "inspect the GPU");
  GpuFacts facts{properties.name, 0, 0};
  if (properties.major < kOldestGeneration) {
    throw DeviceError("The " + facts.name + " has compute capability " +
                      std::to_string(properties.major) + "." + std::to_string(properties.minor) +
                      ", and knnmt needs 8.0 or later. Use the device cpu, or pick another card "
                      "with CUDA_VISIBLE_DEVICES.");
  }
  check(cudaMemGetInfo(&facts.free_bytes, &facts.total_bytes), "inspect the GPU");
  return facts;
}

int multiprocessors() {
  static const int count = [] {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, 0), "inspect the GPU");
    return properties.multiProcessorCount;
  }();
  return count;
}

Buffer allocate(size_t bytes) {
  const OnGpu on_gpu;
  void* data = nullptr;
  const std::string doing = "allocate " + std::to_string((bytes >> 20) + 1) + " MiB";
  check(cudaMalloc(&data, bytes ? bytes : 1), doing.c_str());
  return Buffer(data, cudaFree);
}

Buffer to_device(const void* host, size_t bytes) {
  if (!host) return nullptr;
  const OnGpu on_gpu;
  Buffer buffer = allocate(bytes);
  check(cudaMemcpyAsync(buffer.get(), host, bytes, cudaMemcpyDefault, cudaStreamPerThread),
        "copy to the GPU");
  check(cudaStreamSynchronize(cudaStreamPerThread), "copy to the GPU");
  return buffer;
}

}  // namespace knnmt::cuda
