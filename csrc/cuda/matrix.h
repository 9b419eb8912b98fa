#pragma once

#include "cuda/runtime.h"

namespace knnmt::cuda {

// [padded_outputs, depth], with the bias in the columns after the weights. The padding gives every
// product the alignment that the tensor cores' kernels need.
class PackedMatrix : public Matrix {
 public:
  PackedMatrix(std::span<const LinearView> parts, Precision precision);

  Precision precision;
  int padded_outputs, depth;
  Buffer weights;
};

}  // namespace knnmt::cuda
