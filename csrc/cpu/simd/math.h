// Elementary functions on vectors, to about one part in ten million.
#pragma once

#include "backend/ops.h"
#include "cpu/simd/vector.h"

namespace knnmt::cpu {
namespace {

// For x <= 0. Below -60 it is 0, which keeps slow subnormal numbers out of later products.
KNNMT_INLINE Floats exp_negative(Floats x) {
  const Floats clamped = max(x, splat(-60));
  const Ints power = truncate(fma(clamped, splat(1.44269504f), splat(-0.5f)));
  const Floats n = to_floats(power);
  // ln 2 in two parts, so that the first product is exact.
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Floats series = fma(r, splat(1.f / 720), splat(1.f / 120));
  series = fma(r, series, splat(1.f / 24));
  series = fma(r, series, splat(1.f / 6));
  series = fma(r, series, splat(0.5f));
  series = fma(r, fma(r, series, splat(1)), splat(1));
  return x > splat(-60) ? series * Floats((power + 127) << 23) : Floats{};
}

KNNMT_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_negative(min(x, -x));
  return (x < Floats{} ? small : splat(1)) / (1 + small);
}

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf.
KNNMT_INLINE Floats normal_cdf(Floats x) {
  const Floats z = max(x, -x) * 0.707106781f;
  const Floats t = 1 / fma(z, splat(0.3275911f), splat(1));
  Floats series = fma(t, splat(1.061405429f), splat(-1.453152027f));
  series = fma(t, series, splat(1.421413741f));
  series = fma(t, series, splat(-0.284496736f));
  series = fma(t, series, splat(0.254829592f));
  const Floats tail = 0.5f * t * series * exp_negative(-z * z);
  return x < Floats{} ? tail : 1 - tail;
}

KNNMT_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kRelu:
      return max(x, Floats{});
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 = sigmoid(2y)
      return x * sigmoid(1.59576912f * x * fma(x * x, splat(0.044715f), splat(1)));
    case Activation::kSilu:
      return x * sigmoid(x);
    default:
      return x;
  }
}

}  // namespace
}  // namespace knnmt::cpu
