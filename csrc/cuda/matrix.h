#pragma once

#include "cuda/runtime.h"

namespace knnmt::cuda {

// [padded_outputs, depth]. The padding is zeros, and gives every product the alignment that the
// tensor cores' kernels need.
class PackedMatrix : public Matrix {
 public:
  PackedMatrix(std::span<const LinearView> parts, Precision precision);

  Precision precision;
  int padded_outputs, depth;
  Buffer weights;
  Buffer bias, narrow_bias;  // if any. cuBLASLt wants it in the output's type.
};

}  // namespace knnmt::cuda
