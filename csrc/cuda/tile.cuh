// The tensor cores: a 16 x 16 tile times an 8 x 16 tile's transpose, in bfloat16.
#pragma once

#include "cuda/block.cuh"

namespace knnmt::cuda {

constexpr int kRun = 8;                    // neighbouring columns that a lane loads
using Pairs = Vector<uint32_t, kRun / 2>;  // of bfloat16

// PTX's mma.m16n8k16. Lane 4g + t gives two pairs of columns from the tall tile's rows g (`upper`)
// and g + 8 (`lower`) and from the other's row g. It holds the sums of those two rows with the
// other's rows 2t and 2t + 1. Which columns they are does not matter, as long as both tiles agree.
__device__ inline void multiply_tile(const uint32_t* upper, const uint32_t* lower,
                                     const uint32_t* other, float (&sums)[4]) {
#ifdef __CUDACC__
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(other[0]), "r"(other[1]));
#else
  emulator::mma({upper[0], lower[0], upper[1], lower[1], other[0], other[1]}, sums);
#endif
}

// The same over a whole run of each row.
__device__ inline void multiply_runs(const Pairs& upper, const Pairs& lower, const Pairs& other,
                                     float (&sums)[4]) {
#pragma unroll
  for (int i = 0; i < kRun / 2; i += 2)
    multiply_tile(upper.values + i, lower.values + i, other.values + i, sums);
}

__device__ inline Pairs load_run(const BFloat16* address) {
  return bit_cast<Pairs>(load<kRun>(address));
}

template <int Size>
__device__ inline Vector<uint32_t, Size / 2> to_pairs(const Vector<float, Size>& values) {
  return bit_cast<Vector<uint32_t, Size / 2>>(convert<BFloat16>(values));
}

}  // namespace knnmt::cuda
