// A linear layer packed for the CPU's kernels; kernels.h has the layouts.
#pragma once

#include "cpu/allocate.h"

namespace knnmt::cpu {

enum class Precision { kFloat32, kInt8 };

class PackedMatrix : public Matrix {
 public:
  // Stacks `parts` by their outputs.
  PackedMatrix(std::span<const LinearView> parts, Precision precision, Inputs kind = Inputs::kAny,
               int threads = 1);

  Precision precision;
  int depth, padded_outputs;
  Buffer weights;
  Buffer sparse_weights;  // only for int8 with rectified inputs
  std::vector<float> bias, scales, sums;

 private:
  void pack_float(int output, const float* row);
  void pack_int8(int output, const float* row, int8_t* quantized);
};

}  // namespace knnmt::cpu
