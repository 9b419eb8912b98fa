// The CPU's vector kernels. cpu/simd/ holds them once and is compiled for each instruction set.
//
// No kernel's result for a row depends on the other rows or on how the work was split.
#pragma once

#include "backend/ops.h"

namespace knnmt::cpu {

// Matrices are packed in panels of 16 outputs and padded to whole tiles.
constexpr int kPanel = 16;
constexpr int kOutputAlignment = 64;
// An int8 panel is [inputs / 4][16 outputs][4 inputs]. In each run of 16 inputs, the eight with
// index % 4 < 2 are summed in 16 bits, as are the other eight; packing makes that safe.
constexpr int kInputRun = 16;
// `block_maxima` has one maximum for this many values.
constexpr int kBlock = 64;

// value = scale * (byte - zero)
struct RowScale {
  float scale, zero;
};

struct Product {
  int rows;
  int depth;  // inputs; for int8, padded to whole runs
  const void* input;
  const void* weights;
  const float* bias;
  // int8 only
  const RowScale* row_scales;
  const float* column_scales;
  const float* column_sums;

  float* output;  // [rows, outputs]
  int outputs;
  Activation activation;
  Write write;
};

// The non-zero bytes of a row, each as input << 8 | byte, and zeros up to a multiple of four.
struct SparseRow {
  const uint32_t* terms;
  int count;
};

struct Kernels {
  const char* name;
  int lanes;  // floats in a vector

  void (*normalize)(const NormWeights& norm, const float* input, float* output);
  // Writes `count` bytes, then zeros up to a whole run.
  RowScale (*quantize)(const float* input, int count, uint8_t* output);
  // Returns the scale: value = scale * byte.
  float (*quantize_signed)(const float* input, int count, int8_t* output);
  // Lists the non-zero bytes and returns how many there are. `terms` needs count + 16 places.
  int (*list_terms)(const uint8_t* input, int count, uint32_t* terms);

  // These compute outputs [first, last), which are multiples of kOutputAlignment.
  void (*multiply_float)(const Product& product, int first, int last);
  void (*multiply_int8)(const Product& product, int first, int last);
  // The input is a SparseRow for each row; the weights are [strips][depth][sparse_strip], and
  // first and last are multiples of the strip.
  void (*multiply_sparse)(const Product& product, int first, int last);
  int sparse_strip;

  void (*store_halves)(const float* input, int count, uint16_t* output);
  // One row of `op`. `scores` needs heads * (keys + 32) places.
  void (*attend_floats)(const AttentionOp& op, int row, float* scores);
  void (*attend_halves)(const AttentionOp& op, int row, float* scores);

  // Returns the largest of all.
  float (*block_maxima)(const float* values, int count, float* maxima);
  // The sum of exp((value - largest) * scale).
  float (*sum_exp)(const float* values, int count, const float* maxima, float largest, float scale);
  // The same, with each term good to 4%, and as often too large as too small.
  float (*rough_sum_exp)(const float* values, int count, float largest, float scale);
  int (*count_above)(const float* values, int count, float bar);
  // Lists the values that reach `bar`, in order, and returns how many. Needs kBlock spare places.
  int (*list_above)(const float* values, int count, const float* maxima, float bar, int32_t* found);
  // output = value * scale + shift
  void (*rescale)(const float* values, int count, float scale, float shift, float* output);

  // The query's product with each listed row of `table` [any, width].
  void (*dot_rows)(const float* query, const int8_t* table, int width, const int32_t* rows,
                   int count, float* output);
  float (*distance_float)(const float* query, const float* key, int width);
  float (*distance_int8)(const float* query, const int8_t* key, float scale, int width);
};

// The widest set that this CPU runs, or the one that KNNMT_ISA names.
const Kernels& kernels();
// Writes up to three names, widest first, and returns how many.
int supported_instruction_sets(const char** names);

}  // namespace knnmt::cpu
