// The product after a ReLU. Nearly all inputs are zero, so only the others' weights are read. The
// sums are the same integers as the dense product's.
//
// Byte 4 * lane + q of each vector of weights is for output q * kLanes + lane, which is the order
// in which they come out of 16-bit sums.
#pragma once

#include "cpu/simd/multiply.h"

namespace knnmt::cpu {
namespace {

constexpr int kSparseVectors = kLanes == 16 ? 2 : 4;
constexpr int kSparseStrip = kSparseVectors * 4 * kLanes;
using StripSums = Ints[4 * kSparseVectors];

KNNMT_INLINE const char* term_weights(const char* strip, uint32_t term) {
  return strip + size_t(term >> 8) * kSparseStrip;
}

KNNMT_INLINE void prefetch_ahead(const char* strip, SparseRow row, int term) {
  constexpr int kTermsAhead = 12;
  const char* ahead = term_weights(strip, row.terms[min(term + kTermsAhead, row.count - 1)]);
  for (int line = 0; line < kSparseStrip; line += 64) __builtin_prefetch(ahead + line);
}

#ifdef KNNMT_AVX512VNNI_KERNELS

// Four terms' weights are interleaved, so that one instruction adds all four.
template <bool Prefetches>
KNNMT_INLINE void sum_terms(const char* strip, SparseRow row, StripSums& sums) {
  Ints quads[kSparseVectors][4] = {};
  for (int i = 0; i < row.count; i += 4) {
    const Ints values = low_bytes(row.terms + i);
    KNNMT_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
      Ints w[4];
      KNNMT_UNROLL for (int j = 0; j < 4; ++j) {
        if (Prefetches && v == 0) prefetch_ahead(strip, row, i + j);
        w[j] = load_as<Ints>(term_weights(strip, row.terms[i + j]) + v * sizeof(Ints));
      }
      interleave_bytes(w);
      KNNMT_UNROLL for (int j = 0; j < 4; ++j) {
        pin(quads[v][j] = add_quads(quads[v][j], values, w[j]));
      }
    }
  }
  KNNMT_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
    transpose_words(quads[v]);
    KNNMT_UNROLL for (int j = 0; j < 4; ++j) sums[4 * v + j] = quads[v][j];
  }
}

#else

template <bool Prefetches>
KNNMT_INLINE void sum_terms(const char* strip, SparseRow row, StripSums& sums) {
  using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
  constexpr int kMostInShort = 32767 / 127;
  for (Ints& each : sums) each = Ints{};
  for (int i = 0; i < row.count;) {
    Shorts even[kSparseVectors] = {}, odd[kSparseVectors] = {};
    for (int room = kMostInShort; i < row.count; ++i) {
      const int32_t value = row.terms[i] & 0xff;
      if ((room -= value) < 0) break;
      if (Prefetches) prefetch_ahead(strip, row, i);
      const char* weights = term_weights(strip, row.terms[i]);
      const Shorts low = Shorts{} + int16_t(value);
      const Words high = Words(low) << 8;
      KNNMT_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
        const Ints w = load_as<Ints>(weights + v * sizeof(Ints));
        even[v] += multiply_pairs(Ints(low), w);
        odd[v] += multiply_pairs(Ints(high), w);
      }
    }
    KNNMT_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
      sums[4 * v] += Ints(Words(even[v]) << 16) >> 16;
      sums[4 * v + 1] += Ints(Words(odd[v]) << 16) >> 16;
      sums[4 * v + 2] += Ints(even[v]) >> 16;
      sums[4 * v + 3] += Ints(odd[v]) >> 16;
    }
    asm("" : : "r"(sums) : "memory");
  }
}

#endif

void multiply_sparse(const Product& p, int first, int last) {
  const SparseRow* rows = static_cast<const SparseRow*>(p.input);
  int64_t terms = 0;
  for (int row = 0; row < p.rows; ++row) terms += rows[row].count;
  // Many rows between them need most of a strip, and memory gives it far sooner in order.
  const bool whole = terms >= p.depth;
  const size_t strip_bytes = size_t(kSparseStrip) * p.depth;
  for (int column = first; column < min(last, p.outputs); column += kSparseStrip) {
    const char* strip = static_cast<const char*>(p.weights) + size_t(column) * p.depth;
    for (size_t i = 0; whole && i < strip_bytes; i += 64)
      static_cast<const volatile char*>(strip)[i];
    for (int row = 0; row < p.rows; ++row) {
      StripSums sums;
      whole ? sum_terms<false>(strip, rows[row], sums) : sum_terms<true>(strip, rows[row], sums);
      write_out<4 * kSparseVectors>(p, row, 1, column, sums);
    }
  }
}

}  // namespace
}  // namespace knnmt::cpu
