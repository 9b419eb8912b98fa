// 16-bit floats as plain bits, so that host and device code share one type.
#pragma once

#include <cstring>

#include "backend/portable.h"

namespace knnmt {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
KNNMT_PORTABLE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

KNNMT_PORTABLE float widen(float value) { return value; }

KNNMT_PORTABLE float widen(BFloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

KNNMT_PORTABLE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t sign = uint32_t(value.bits & 0x8000) << 16, rest = (value.bits & 0x7fff) << 13;
  // The product moves the exponent's bias, for subnormal numbers too.
  return rest >= 0x7c00 << 13 ? bit_cast<float>(sign | rest | 0x7f800000)
                              : bit_cast<float>(sign | rest) * 0x1p112f;
#endif
}

// Rounds to the nearest, and ties to even.
template <class Element>
KNNMT_PORTABLE Element narrow(float value) {
  return value;
}

template <>
KNNMT_PORTABLE BFloat16 narrow<BFloat16>(float value) {
#if __CUDA_ARCH__ >= 800
  BFloat16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
#else
  const auto bits = bit_cast<uint32_t>(value);
  return {uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

}  // namespace knnmt
