// The CUDA runtime, with its failures as DeviceError.
#pragma once

#include <string>

#include "cuda/kernels.h"

namespace knnmt::cuda {

void check(cudaError_t status, const char* doing);

// Makes a GPU current on this thread for a while. Models and stores live on the first visible one.
class OnGpu {
 public:
  explicit OnGpu(int gpu = 0);
  OnGpu(const OnGpu&) = delete;
  ~OnGpu();

 private:
  int gpu_, previous_ = 0;
};

struct GpuFacts {
  std::string name;
  size_t free_bytes, total_bytes;
};

// Throws if there is no GPU, or none that this build runs on.
GpuFacts inspect_gpu();

Buffer allocate(size_t bytes);
// A copy on the device, complete for every stream when this returns. Null stays null.
Buffer to_device(const void* host, size_t bytes);

template <class Op>
void start(const Launch<Op>& launch, cudaStream_t stream) {
  if (launch.blocks.x == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = launch.blocks;
  config.blockDim = dim3(launch.threads);
  config.stream = stream;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = launch.start == Start::kEarly && kernels_start_early();
  check(cudaLaunchKernelEx(&config, launch.kernel, launch.op), "launch a kernel");
}

}  // namespace knnmt::cuda
