// A linear layer packed for the CPU's kernels; kernels.h has the layouts.
#pragma once

#include <optional>

#include "cpu/allocate.h"

namespace knnmt::cpu {

enum class Precision { kFloat32, kInt8 };

// An output layer's columns differ in size and share an offset, which int8 would waste its range
// on. Its softmax is the same if the columns are centred and levelled and the inputs scaled to
// match.
class ColumnBalance {
 public:
  explicit ColumnBalance(const LinearView& layer);

  void level_weights(const float* row, float* output) const;
  void scale_inputs(const float* row, float* output) const;

 private:
  std::vector<float> means_, sizes_, inverse_sizes_;
};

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
  std::optional<ColumnBalance> balance;  // only for int8 with final states

 private:
  void pack_float(int output, const float* row);
  void pack_int8(int output, const float* row, int8_t* quantized);
};

}  // namespace knnmt::cpu
