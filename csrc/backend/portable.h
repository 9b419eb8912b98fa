// Marks code that both the CPU and the CUDA kernels compile.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define KNNMT_PORTABLE __host__ __device__ inline
#else
#define KNNMT_PORTABLE inline
#endif

namespace knnmt {

constexpr float kInfinity = INFINITY;

template <class T>
KNNMT_PORTABLE constexpr T round_up(T value, T multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace knnmt
