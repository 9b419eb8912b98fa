// Vector types, and the few operations that differ between instruction sets.
//
// Files in this folder use no standard-library template: the linker may keep any one copy of
// those, and an AVX-512 copy would crash other CPUs.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(KNNMT_AVX512VNNI_KERNELS) || defined(KNNMT_AVX2_KERNELS)
#include <immintrin.h>
#endif

#define KNNMT_INLINE inline __attribute__((always_inline))
#define KNNMT_UNROLL _Pragma("GCC unroll 16")

namespace knnmt::cpu {
namespace {

#if defined(KNNMT_AVX512VNNI_KERNELS)
constexpr int kLanes = 16;
#elif defined(KNNMT_AVX2_KERNELS)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Floats4 = float __attribute__((vector_size(16)));

template <class Vector>
KNNMT_INLINE Vector load_as(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

KNNMT_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
KNNMT_INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
KNNMT_INLINE Floats splat(float x) { return x - Floats{}; }
KNNMT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
KNNMT_INLINE Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
KNNMT_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
KNNMT_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
KNNMT_INLINE int min(int a, int b) { return a < b ? a : b; }

// Each set defines:
//   fma(a, b, c)          a * b + c
//   load(halves or int8)  kLanes values as floats
//   store(halves or u8)   the reverse; values are in range
//   add_quads(t, u, s)    with VNNI: t plus unsigned times signed bytes, four products to a lane
//   multiply_pairs(u, s)  without: the same products, two to a short
//   add_pairs(x)          without: adjacent shorts added
//   nonzero_bytes(x)      a bit for each byte
//   lanes_above(x, bar)   a bit for each lane that reaches the bar
//   sum4(a, b, c, d)      each vector's sum
#if defined(KNNMT_AVX512VNNI_KERNELS)

KNNMT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KNNMT_INLINE Floats load(const uint16_t* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
KNNMT_INLINE Floats load(const int8_t* from) {
  return to_floats(Ints(_mm512_cvtepi8_epi32(load_as<__m128i>(from))));
}
KNNMT_INLINE void store(uint16_t* to, Floats x) {
  const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
}
KNNMT_INLINE void store(uint8_t* to, Ints x) {
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(x));
  std::memcpy(to, &bytes, sizeof bytes);
}
KNNMT_INLINE Ints add_quads(Ints sums, Ints u, Ints s) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(u), __m512i(s)));
}
// The lowest byte of each of four words, in every lane.
KNNMT_INLINE Ints low_bytes(const uint32_t* words) {
  const __m512i repeated = _mm512_broadcast_i32x4(load_as<__m128i>(words));
  return Ints(_mm512_shuffle_epi8(repeated, _mm512_set1_epi32(0x0c080400)));
}
// Within each 16 bytes, word j of x[q] becomes byte 4 * q + j of each of the four vectors.
KNNMT_INLINE void interleave_bytes(Ints (&x)[4]) {
  const __m512i a = __m512i(x[0]), b = __m512i(x[1]), c = __m512i(x[2]), d = __m512i(x[3]);
  const __m512i low_ab = _mm512_unpacklo_epi8(a, b), high_ab = _mm512_unpackhi_epi8(a, b);
  const __m512i low_cd = _mm512_unpacklo_epi8(c, d), high_cd = _mm512_unpackhi_epi8(c, d);
  x[0] = Ints(_mm512_unpacklo_epi16(low_ab, low_cd));
  x[1] = Ints(_mm512_unpackhi_epi16(low_ab, low_cd));
  x[2] = Ints(_mm512_unpacklo_epi16(high_ab, high_cd));
  x[3] = Ints(_mm512_unpackhi_epi16(high_ab, high_cd));
}
// Within each 16 bytes, word j of x[q] changes places with word q of x[j].
KNNMT_INLINE void transpose_words(Ints (&x)[4]) {
  const __m512i a = __m512i(x[0]), b = __m512i(x[1]), c = __m512i(x[2]), d = __m512i(x[3]);
  const __m512i low_ab = _mm512_unpacklo_epi32(a, b), high_ab = _mm512_unpackhi_epi32(a, b);
  const __m512i low_cd = _mm512_unpacklo_epi32(c, d), high_cd = _mm512_unpackhi_epi32(c, d);
  x[0] = Ints(_mm512_unpacklo_epi64(low_ab, low_cd));
  x[1] = Ints(_mm512_unpackhi_epi64(low_ab, low_cd));
  x[2] = Ints(_mm512_unpacklo_epi64(high_ab, high_cd));
  x[3] = Ints(_mm512_unpackhi_epi64(high_ab, high_cd));
}
KNNMT_INLINE uint64_t nonzero_bytes(Ints x) {
  return _mm512_test_epi8_mask(__m512i(x), __m512i(x));
}
KNNMT_INLINE uint64_t lanes_above(Floats x, Floats bar) {
  return _mm512_cmp_ps_mask(x, bar, _CMP_GE_OQ);
}
KNNMT_INLINE Floats4 sum4(Floats a, Floats b, Floats c, Floats d) {
  const auto fold = [](Floats x) {
    return _mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
  };
  const __m256 x =
      _mm256_hadd_ps(_mm256_hadd_ps(fold(a), fold(b)), _mm256_hadd_ps(fold(c), fold(d)));
  return _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
}

#elif defined(KNNMT_AVX2_KERNELS)

KNNMT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KNNMT_INLINE Floats load(const uint16_t* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
KNNMT_INLINE Floats load(const int8_t* from) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)))));
}
KNNMT_INLINE void store(uint16_t* to, Floats x) {
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
}
KNNMT_INLINE void store(uint8_t* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  const __m128i bytes = _mm_packus_epi16(shorts, shorts);
  std::memcpy(to, &bytes, kLanes);
}
KNNMT_INLINE Shorts multiply_pairs(Ints u, Ints s) {
  return Shorts(_mm256_maddubs_epi16(__m256i(u), __m256i(s)));
}
KNNMT_INLINE Ints add_pairs(Shorts x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}
KNNMT_INLINE uint64_t nonzero_bytes(Ints x) {
  return ~uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(__m256i(x), _mm256_setzero_si256())));
}
KNNMT_INLINE uint64_t lanes_above(Floats x, Floats bar) {
  return _mm256_movemask_ps(_mm256_cmp_ps(x, bar, _CMP_GE_OQ));
}
KNNMT_INLINE Floats4 sum4(Floats a, Floats b, Floats c, Floats d) {
  const __m256 x = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
}

#else  // NEON, SSE2, or whatever the compiler makes of 128-bit vectors

KNNMT_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// A half is a float with 13 bits fewer and an exponent 112 lower. `store` writes no subnormals.
KNNMT_INLINE Floats load(const uint16_t* from) {
  const Words bits = __builtin_convertvector(load_as<Halves>(from), Words);
  return Floats((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}
KNNMT_INLINE void store(uint16_t* to, Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  const Words rounded = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words bits = (size < (113u << 23) ? Words{} : rounded) | (Words(x) >> 16 & 0x8000);
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(to, &halves, sizeof halves);
}
KNNMT_INLINE Floats load(const int8_t* from) {
  return to_floats(Ints{from[0], from[1], from[2], from[3]});
}
KNNMT_INLINE void store(uint8_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = x[i];
}
KNNMT_INLINE Shorts multiply_pairs(Ints u, Ints s) {
  const Shorts even = Shorts(UnsignedShorts(s) << 8) >> 8, odd = Shorts(s) >> 8;
  return (Shorts(u) & 0xff) * even + Shorts(UnsignedShorts(u) >> 8) * odd;
}
KNNMT_INLINE Ints add_pairs(Shorts x) { return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16); }
KNNMT_INLINE uint64_t nonzero_bytes(Ints x) {
  uint64_t bits = 0;
  for (int i = 0; i < 4 * kLanes; ++i) bits |= uint64_t((x[i / 4] >> i % 4 * 8 & 0xff) != 0) << i;
  return bits;
}
KNNMT_INLINE uint64_t lanes_above(Floats x, Floats bar) {
  const Ints bits = (x >= bar) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
KNNMT_INLINE Floats4 sum4(Floats a, Floats b, Floats c, Floats d) {
  const auto pairs = [](Floats x, Floats y) {
    return Floats{x[0], x[2], y[0], y[2]} + Floats{x[1], x[3], y[1], y[3]};
  };
  return pairs(pairs(a, b), pairs(c, d));
}

#endif

// Keeps a running sum in one register. Left alone, the compiler regroups the additions and spills.
template <class Vector>
KNNMT_INLINE void pin(Vector& x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
}

// The first `count` values, if that is less than a vector, with `fill` after them.
template <class T>
KNNMT_INLINE Floats load(const T* from, int count, T fill = 0) {
  if (count >= kLanes) return load(from);
  T padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? from[i] : fill;
  return load(padded);
}

template <class T, class Vector>
KNNMT_INLINE void store(T* to, Vector x, int count) {
  if (count >= kLanes) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  for (int i = 0; i < count; ++i) to[i] = padded[i];
}

KNNMT_INLINE float sum(Floats x) { return sum4(x, x, x, x)[0]; }

KNNMT_INLINE float largest(Floats x) {
  Floats4 parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  Floats4 top = parts[0];
  for (int i = 1; i < kLanes / 4; ++i) top = parts[i] > top ? parts[i] : top;
  const Floats4 swapped{top[2], top[3], top[0], top[1]};
  top = swapped > top ? swapped : top;
  return top[1] > top[0] ? top[1] : top[0];
}

}  // namespace
}  // namespace knnmt::cpu
