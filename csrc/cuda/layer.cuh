// What comes before and after a matrix product: the norm of a row, and the activation.
#pragma once

#include "cuda/block.cuh"

namespace knnmt::cuda {

struct RowNorm {
  // One whole warp measures a row. for_parts(visit) calls visit(column, Vector) on a lane's share.
  template <class ForParts>
  __device__ static RowNorm of(const NormWeights& norm, const ForParts& for_parts) {
    const auto mean_of = [&](auto term) {
      float sum = 0;
      for_parts([&](int, const auto& part) {
#pragma unroll
        for (const float value : part.values) sum += term(value);
      });
      return across_warp(sum, Sum()) / norm.width;
    };
    if (!norm.gain) return {0, 1};
    const float mean = norm.centered ? mean_of([](float x) { return x; }) : 0;
    const float variance = mean_of([&](float x) { return (x - mean) * (x - mean); });
    return {mean, 1 / sqrtf(variance + norm.epsilon)};
  }

  template <int Size>
  __device__ Vector<float, Size> apply(const NormWeights& norm, int column,
                                       Vector<float, Size> part) const {
    if (!norm.gain) return part;
    const auto gain = load<Size>(norm.gain + column);
    const auto bias = norm.bias ? load<Size>(norm.bias + column) : Vector<float, Size>{};
#pragma unroll
    for (int i = 0; i < Size; ++i)
      part.values[i] = (part.values[i] - mean) * scale * gain.values[i] + bias.values[i];
    return part;
  }

  float mean, scale;
};

__device__ inline float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kRelu:
      return fmaxf(x, 0);
    case Activation::kGelu:
      return 0.5f * x * (1 + erff(0.707106781f * x));
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 = sigmoid(2y)
      return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
    case Activation::kSilu:
      return x * sigmoid(x);
    default:
      return x;
  }
}

__device__ inline float written(Write write, float old, float value) {
  return write == Write::kAdd ? old + value : write == Write::kMultiply ? old * value : value;
}

}  // namespace knnmt::cuda
