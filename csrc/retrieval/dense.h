// The dense form of the mixing on a caller's own arrays, for knnmt.ops.
#pragma once

#include "backend/numbers.h"
#include "retrieval/mixing.h"

namespace knnmt {

enum class Number { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

// Strides count elements.
struct ArrayView {
  void* data = nullptr;
  Number type = Number::kFloat32;
  int64_t row_stride = 0, column_stride = 0;

  template <class T>
  KNNMT_PORTABLE T* at(int row, int column = 0) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }

  KNNMT_PORTABLE float real(int row, int column) const {
    if (type == Number::kFloat16) return widen(*at<Float16>(row, column));
    if (type == Number::kBFloat16) return widen(*at<BFloat16>(row, column));
    return *at<float>(row, column);
  }

  KNNMT_PORTABLE int64_t integer(int row, int column) const {
    return type == Number::kInt32 ? *at<int32_t>(row, column) : *at<int64_t>(row, column);
  }
};

struct DenseOp {
  ArrayView logits, output;     // [rows, vocabulary], each row contiguous; the output is float32
  ArrayView distances, tokens;  // [rows, k], in any order
  ArrayView weights;            // [rows]; without data, `weight` is for all rows
  int rows, vocabulary, k;
  float temperature, weight;
  bool normalized;  // the logits are log-probabilities already

  KNNMT_PORTABLE float weight_of(int row) const {
    return fminf(fmaxf(weights.data ? weights.real(row, 0) : weight, 0), 1);
  }

  // -1 for a missing neighbour. One outside the vocabulary counts as missing.
  KNNMT_PORTABLE int32_t token(int row, int neighbor) const {
    const int64_t id = tokens.integer(row, neighbor);
    return id >= 0 && id < vocabulary ? id : -1;
  }
};

}  // namespace knnmt
