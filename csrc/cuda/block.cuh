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

// Waits until their results can be seen, and lets the next early kernel start.
__device__ inline void follow_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts 128 bytes on their way to the L2 cache.
__device__ inline void prefetch_line([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Loaded and stored up to 16 bytes at a time.
template <class Element, int Size>
struct alignas(sizeof(Element) * Size < 16 ? sizeof(Element) * Size : 16) Vector {
  __device__ float wide(int i) const {
    if constexpr (std::is_same_v<Element, BFloat16> && Size > 1) {
      // Taken as words, a pair stays in one register and each half costs one instruction.
      const uint32_t pair = bit_cast<Vector<uint32_t, Size / 2>>(*this).values[i / 2];
      return bit_cast<float>(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return widen(values[i]);
    }
  }

  Element values[Size];
};

template <int Size, class Element>
__device__ inline Vector<Element, Size> load(const Element* address) {
  using Whole = Vector<Element, Size>;
  using Words =
      std::conditional_t<sizeof(Whole) % 4 != 0, Whole, Vector<uint32_t, (sizeof(Whole) + 3) / 4>>;
  return bit_cast<Whole>(*reinterpret_cast<const Words*>(address));
}

template <class Element, int Size>
__device__ inline void store(Element* address, const Vector<Element, Size>& values) {
  *reinterpret_cast<Vector<Element, Size>*>(address) = values;
}

template <class To, class From, int Size>
__device__ inline Vector<To, Size> convert(const Vector<From, Size>& from) {
  Vector<To, Size> to;
#pragma unroll
  for (int i = 0; i < Size; ++i) to.values[i] = narrow<To>(from.wide(i));
  return to;
}

template <int Size>
__device__ inline Vector<float, Size> load(const Activations& from, size_t first) {
  if (from.precision == Precision::kFloat32)
    return load<Size>(static_cast<const float*>(from.data) + first);
  return convert<float>(load<Size>(static_cast<const BFloat16*>(from.data) + first));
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

// Every lane must call it. It combines the lanes that are `step` apart within each run of `lanes`,
// both powers of two, and they all get the same result.
template <class T, class Combine>
__device__ inline T across_warp(T value, Combine combine, int lanes = kWarp, int step = 1) {
  using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  static_assert(sizeof(Bits) == sizeof(T));
#pragma unroll
  for (int mask = lanes / 2; mask >= step; mask /= 2)
    value = combine(value, bit_cast<T>(__shfl_xor_sync(kWholeWarp, bit_cast<Bits>(value), mask)));
  return value;
}

// Every thread of a power of two must call it, and gets the same result. It is a barrier too.
template <class T, class Combine>
__device__ inline T across_block(T value, Combine combine) {
  __shared__ T of_warps[kWarp];
  value = across_warp(value, combine);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  const int warps = blockDim.x / kWarp;
  value = of_warps[lane() & (warps - 1)];
  __syncthreads();
  return across_warp(value, combine, warps);
}

template <int Size>
__device__ inline void put(const PackedRows& packed, size_t row, int column,
                           const Vector<float, Size>& values) {
  if (!packed.data) return;
  const size_t at = row * packed.stride + column;
  if (packed.precision == Precision::kFloat32) {
    store(static_cast<float*>(packed.data) + at, values);
  } else {
    store(static_cast<BFloat16*>(packed.data) + at, convert<BFloat16>(values));
  }
}

// Writes what follows a row's values. Threads `thread` of `threads` share the work.
__device__ inline void put_padding(const PackedRows& packed, size_t row, int thread, int threads) {
  for (int column = packed.width + thread; column < packed.stride; column += threads)
    put<1>(packed, row, column, {0});
}

}  // namespace knnmt::cuda
