// What the threads of a warp or a block do together. Blocks are whole warps along x.
#pragma once

#include <type_traits>

#include "cuda/kernels.h"
#include "search/beam.h"

namespace knnmt::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp() { return threadIdx.x / kWarp; }
// In a grid along x alone.
__device__ inline int warp_in_grid() { return blockIdx.x * (blockDim.x / kWarp) + warp(); }

inline unsigned pieces(size_t count, size_t size) { return (count + size - 1) / size; }

// Loaded and stored in one instruction.
template <class Element, int Size>
struct alignas(sizeof(Element) * Size) Vector {
  Element values[Size];
};

template <int Size, class Element>
__device__ inline Vector<Element, Size> load(const Element* address) {
  return *reinterpret_cast<const Vector<Element, Size>*>(address);
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ Candidate operator()(Candidate a, Candidate b) const { return outranks(a, b) ? a : b; }
};

// Every lane must call it, and gets the same result.
template <class T, class Combine>
__device__ inline T across_warp(T value, Combine combine) {
  using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  static_assert(sizeof(Bits) == sizeof(T));
#pragma unroll
  for (int mask = kWarp / 2; mask; mask /= 2)
    value = combine(value, bit_cast<T>(__shfl_xor_sync(kWholeWarp, bit_cast<Bits>(value), mask)));
  return value;
}

// Every thread must call it, and gets the same result. It is a barrier too.
template <class T, class Combine>
__device__ inline T across_block(T value, Combine combine) {
  __shared__ T of_warps[kWarp];
  value = across_warp(value, combine);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned i = 1; i < blockDim.x / kWarp; ++i) value = combine(value, of_warps[i]);
  __syncthreads();
  return value;
}

__device__ inline void put(const PackedRows& packed, size_t row, int column, float value) {
  if (!packed.data) return;
  const size_t at = row * packed.stride + column;
  if (packed.precision == Precision::kFloat32) {
    static_cast<float*>(packed.data)[at] = value;
  } else {
    static_cast<BFloat16*>(packed.data)[at] = narrow<BFloat16>(value);
  }
}

// Writes what follows a row's values. Threads `thread` of `threads` share the work.
__device__ inline void put_padding(const PackedRows& packed, size_t row, int thread, int threads) {
  for (int column = packed.width + thread; column < packed.stride; column += threads)
    put(packed, row, column, column < packed.width + kBiasTerms);
}

}  // namespace knnmt::cuda
