// Kernels over a single row: norms, conversions, reductions and distances.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/math.h"

namespace knnmt::cpu {
namespace {

constexpr float kLowest = -__builtin_inff();

// Calls visit(offset, remaining, which of four) for each vector of a row. The compiler sees that
// `remaining` is a whole vector in the main loop, and four running sums hide an addition's latency.
template <class Visit>
KNNMT_INLINE void for_each_vector(int count, const Visit& visit) {
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    KNNMT_UNROLL for (int j = 0; j < 4; ++j) visit(i + j * kLanes, kLanes, j);
  }
  for (; i < count; i += kLanes) visit(i, count - i, 0);
}

template <class Add>
KNNMT_INLINE float accumulate(int count, const Add& add) {
  Floats sums[4] = {};
  for_each_vector(count, [&](int i, int n, int j) { sums[j] = add(i, n, sums[j]); });
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void normalize(const NormWeights& norm, const float* input, float* output) {
  const int width = norm.width;
  float mean = 0;
  if (norm.centered)
    mean =
        accumulate(width, [&](int i, int n, Floats s) { return s + load(input + i, n); }) / width;
  const float squares = accumulate(width, [&](int i, int n, Floats s) {
    const Floats x = load(input + i, n, mean) - mean;
    return fma(x, x, s);
  });
  const float scale = 1 / __builtin_sqrtf(squares / width + norm.epsilon);
  const float *gain = norm.gain, *bias = norm.bias;
  for_each_vector(width, [&](int i, int n, int) {
    const Floats x = (load(input + i, n) - mean) * scale * load(gain + i, n);
    store(output + i, bias ? x + load(bias + i, n) : x, n);
  });
}

RowScale quantize(const float* input, int count, uint8_t* output) {
  Floats highs[4] = {}, lows[4] = {};
  for_each_vector(count, [&](int i, int n, int j) {
    const Floats x = load(input + i, n);
    highs[j] = max(x, highs[j]);
    lows[j] = min(x, lows[j]);
  });
  const float high = largest(max(max(highs[0], highs[1]), max(highs[2], highs[3])));
  const float low = -largest(-min(min(lows[0], lows[1]), min(lows[2], lows[3])));
  const float range = high - low > 1e-30f ? high - low : 1;
  const float inverse = 255 / range;
  // Zero is exact, so what a ReLU zeroed stays zero.
  const float zero = truncate(splat(0.5f - low * inverse))[0];
  for_each_vector(count, [&](int i, int n, int) {
    const Floats x = fma(load(input + i, n), splat(inverse), splat(zero + 0.5f));
    store(output + i, truncate(min(x, splat(255))), n);
  });
  for (int i = count; i % kInputRun; ++i) output[i] = 0;
  return {range / 255, zero};
}

float quantize_signed(const float* input, int count, int8_t* output) {
  Floats sizes[4] = {};
  for_each_vector(count, [&](int i, int n, int j) {
    const Floats x = load(input + i, n);
    sizes[j] = max(max(x, -x), sizes[j]);
  });
  const float size = largest(max(max(sizes[0], sizes[1]), max(sizes[2], sizes[3]))) + 1e-30f;
  for_each_vector(count, [&](int i, int n, int) {
    const Ints offset = truncate(fma(load(input + i, n), splat(127 / size), splat(128.5f)));
    store(reinterpret_cast<uint8_t*>(output + i), offset ^ 128, n);
  });
  return size / 127;
}

// Appends term(i) for each set bit i. Writing `Batch` at a time, spares included, avoids a
// mispredicted branch for each.
template <int Batch, class T, class Term>
KNNMT_INLINE T* append_bits(uint64_t bits, T* next, const Term& term) {
  T* const end = next + __builtin_popcountll(bits);
  for (; bits; next += Batch) {
    KNNMT_UNROLL for (int j = 0; j < Batch; ++j, bits &= bits - 1) {
      next[j] = term(__builtin_ctzll(bits | 1ull << 63));
    }
  }
  return end;
}

int list_terms(const uint8_t* input, int count, uint32_t* terms) {
  uint32_t* next = terms;
  int i = 0;
  for (; i + 64 <= count; i += 64) {
    uint64_t bits = 0;
    KNNMT_UNROLL for (int j = 0; j < 64; j += 4 * kLanes) {
      bits |= nonzero_bytes(load_as<Ints>(input + i + j)) << j;
    }
    next = append_bits<8>(bits, next, [&](uint32_t j) { return (i + j) << 8 | input[i + j]; });
  }
  for (; i < count; ++i) {
    if (input[i]) *next++ = uint32_t(i) << 8 | input[i];
  }
  while ((next - terms) % 4) *next++ = 0;
  return next - terms;
}

void store_halves(const float* input, int count, uint16_t* output) {
  for_each_vector(count, [&](int i, int n, int) {
    store(output + i, max(min(load(input + i, n), splat(65504)), splat(-65504)), n);
  });
}

float block_maxima(const float* values, int count, float* maxima) {
  float top = kLowest;
  for (int first = 0; first < count; first += kBlock) {
    Floats tops[2] = {splat(kLowest), splat(kLowest)};
    const auto visit = [&](int i, int n, int j) {
      tops[j % 2] = max(load(values + first + i, n, kLowest), tops[j % 2]);
    };
    count - first >= kBlock ? for_each_vector(kBlock, visit)
                            : for_each_vector(count - first, visit);
    const float own = *maxima++ = largest(max(tops[0], tops[1]));
    top = own > top ? own : top;
  }
  return top;
}

float sum_exp(const float* values, int count, const float* maxima, float top, float scale) {
  // Together, a million values this far down would add less than one part in a million.
  const float negligible = top - 28 / scale;
  Floats sums[4] = {};
  for (int first = 0; first < count; first += kBlock) {
    if (*maxima++ < negligible) continue;
    for_each_vector(min(kBlock, count - first), [&](int i, int n, int j) {
      sums[j] += exp_negative((load(values + first + i, n, kLowest) - top) * scale);
    });
  }
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A float's bits are nearly its logarithm to base 2, in fixed point. The 0.0575 centres the error.
float rough_sum_exp(const float* values, int count, float top, float scale) {
  constexpr float kOne = 1 << 23;
  return accumulate(count, [&](int i, int n, Floats total) {
    const Floats below = load(values + i, n, kLowest) - top;
    const Floats bits =
        fma(below, splat(scale * 1.44269504f * kOne), splat((127 - 0.0575f) * kOne));
    return total + Floats(truncate(max(bits, splat(kOne))));
  });
}

int count_above(const float* values, int count, float bar) {
  return accumulate(count, [&](int i, int n, Floats total) {
    return total + (load(values + i, n, kLowest) >= splat(bar) ? splat(1) : Floats{});
  });
}

int list_above(const float* values, int count, const float* maxima, float bar, int32_t* found) {
  int32_t* next = found;
  for (int first = 0; first < count; first += kBlock) {
    if (!(*maxima++ >= bar)) continue;
    uint64_t bits = 0;
    KNNMT_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      if (first + i >= count) break;
      bits |= lanes_above(load(values + first + i, count - first - i, kLowest), splat(bar)) << i;
    }
    next = append_bits<4>(bits, next, [&](int i) { return first + i; });
  }
  return next - found;
}

void dot_rows(const float* query, const int8_t* table, int width, const int32_t* rows, int count,
              float* output) {
  for (int first = 0; first < count; first += 4) {
    const int8_t *now[4], *ahead[4];
    for (int j = 0; j < 4; ++j) {
      now[j] = table + size_t(rows[min(first + j, count - 1)]) * width;
      ahead[j] = table + size_t(rows[min(first + j + 8, count - 1)]) * width;
    }
    Floats dots[4][2] = {};
    for_each_vector(width, [&](int i, int n, int part) {
      const Floats q = load(query + i, n);
      __builtin_prefetch(ahead[part] + i);
      KNNMT_UNROLL for (int j = 0; j < 4; ++j) {
        dots[j][part % 2] = fma(q, load(now[j] + i, n), dots[j][part % 2]);
      }
    });
    const Floats4 four = sum4(dots[0][0] + dots[0][1], dots[1][0] + dots[1][1],
                              dots[2][0] + dots[2][1], dots[3][0] + dots[3][1]);
    for (int j = 0; j < min(4, count - first); ++j) output[first + j] = four[j];
  }
}

void rescale(const float* values, int count, float scale, float shift, float* output) {
  for_each_vector(
      count, [&](int i, int n, int) { store(output + i, load(values + i, n) * scale + shift, n); });
}

template <class Key>
KNNMT_INLINE float distance(const float* query, const Key* key, float scale, int width) {
  return accumulate(width, [&](int i, int n, Floats s) {
    const Floats gap = fma(load(key + i, n), splat(-scale), load(query + i, n));
    return fma(gap, gap, s);
  });
}

float distance_float(const float* query, const float* key, int width) {
  return distance(query, key, 1, width);
}

float distance_int8(const float* query, const int8_t* key, float scale, int width) {
  return distance(query, key, scale, width);
}

}  // namespace
}  // namespace knnmt::cpu
