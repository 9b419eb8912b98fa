#include "cpu/matrix.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "backend/portable.h"
#include "cpu/kernels.h"

namespace knnmt::cpu {
namespace {

using Floats4 = float __attribute__((vector_size(16)));
using Ints4 = int32_t __attribute__((vector_size(16)));

// With inputs up to 255, weights of one sign that add up to this cannot overflow 16 bits.
constexpr int kGroupLimit = 128;
constexpr int kLargestWeight = 127;

// The largest sum of same-signed weights in either group of a run.
template <class Vector>
auto heaviest_group(const Vector* run) {
  Vector positive{}, all{};
  for (int i = 0; i < 4; ++i) {
    positive += run[i] > 0 ? run[i] : Vector{};
    all += run[i];
  }
  const Vector negative = positive - all;
  return std::max(std::max(positive[0] + positive[1], positive[2] + positive[3]),
                  std::max(negative[0] + negative[1], negative[2] + negative[3]));
}

// Rounding may push a group just past the limit; the weights that it raised most give way.
void trim_groups(const Floats4* exact, Ints4* run) {
  for (const int lane : {0, 2}) {
    for (const int sign : {1, -1}) {
      for (;;) {
        int total = 0, worst = 0;
        float excess = -kInfinity;
        for (int i = 0; i < 8; ++i) {
          const int weight = sign * run[i / 2][lane + i % 2];
          const float raised = weight - sign * exact[i / 2][lane + i % 2];
          if (weight <= 0) continue;
          total += weight;
          if (raised > excess) excess = raised, worst = i;
        }
        if (total <= kGroupLimit) break;
        run[worst / 2][lane + worst % 2] -= sign;
      }
    }
  }
}

// Returns the scale. `row` is padded to whole runs.
float quantize_weights(const Floats4* row, int depth, int8_t* quantized) {
  float heaviest = 0;
  Floats4 poison{};  // becomes NaN if any weight is not finite
  for (int i = 0; i < depth / 4; i += 4) {
    heaviest = std::max(heaviest, heaviest_group(row + i));
    poison += (row[i] + row[i + 1] + row[i + 2] + row[i + 3]) * 0;
  }
  if (!std::isfinite(poison[0] + poison[1] + poison[2] + poison[3] + heaviest)) return NAN;
  const float scale = heaviest > 1e-30f ? heaviest / kLargestWeight : 1;
  for (int i = 0; i < depth / 4; i += 4) {
    Floats4 exact[4];
    Ints4 run[4];
    for (int j = 0; j < 4; ++j) {
      exact[j] = row[i + j] * (1 / scale);
      run[j] = __builtin_convertvector(exact[j] + 128.5f, Ints4) - 128;
    }
    if (heaviest_group(run) > kGroupLimit) trim_groups(exact, run);
    int32_t whole[kInputRun];
    std::memcpy(whole, run, sizeof whole);
    std::copy_n(whole, kInputRun, quantized + 4 * i);
  }
  return scale;
}

}  // namespace

ColumnBalance::ColumnBalance(const LinearView& layer)
    : means_(layer.inputs), sizes_(layer.inputs), inverse_sizes_(layer.inputs) {
  const size_t width = layer.inputs, stride = layer.outputs / 4096 + 1;  // a sample will do
  float count = 0;
  for (size_t row = 0; row < size_t(layer.outputs); row += stride, ++count) {
    for (size_t i = 0; i < width; ++i) {
      const float weight = layer.weight[row * width + i];
      means_[i] += weight;
      sizes_[i] += weight * weight;
    }
  }
  float typical = 1e-20f;
  for (size_t i = 0; i < width; ++i) {
    means_[i] /= count;
    sizes_[i] = std::sqrt(std::max(sizes_[i] / count - means_[i] * means_[i], 0.f));
    typical += sizes_[i] / width;
  }
  for (size_t i = 0; i < width; ++i) {
    sizes_[i] = std::max(sizes_[i] / typical, 0.1f);
    inverse_sizes_[i] = 1 / sizes_[i];
  }
}

void ColumnBalance::level_weights(const float* row, float* output) const {
  for (size_t i = 0; i < means_.size(); ++i) output[i] = (row[i] - means_[i]) * inverse_sizes_[i];
}

void ColumnBalance::scale_inputs(const float* row, float* output) const {
  for (size_t i = 0; i < sizes_.size(); ++i) output[i] = row[i] * sizes_[i];
}

PackedMatrix::PackedMatrix(std::span<const LinearView> parts, Precision precision, Inputs kind,
                           int threads)
    : precision(precision) {
  const bool int8 = precision == Precision::kInt8;
  const bool sparse = int8 && kind == Inputs::kRectified;
  std::vector<const float*> rows;
  inputs = parts[0].inputs;
  for (const LinearView& part : parts) {
    for (int i = 0; i < part.outputs; ++i) {
      rows.push_back(part.weight + size_t(i) * inputs);
      bias.push_back(part.bias ? part.bias[i] : 0);
    }
  }
  outputs = rows.size();
  if (int8 && kind == Inputs::kFinalStates) balance.emplace(parts[0]);
  depth = int8 ? round_up(inputs, kInputRun) : inputs;
  const int alignment = std::max(kOutputAlignment, sparse ? kernels().sparse_strip : 0);
  padded_outputs = round_up(outputs, alignment);
  for (auto* column : {&bias, &scales, &sums}) column->resize(padded_outputs);
  weights = allocate(size_t(padded_outputs) * depth * (int8 ? 1 : sizeof(float)));
  if (sparse) sparse_weights = allocate(size_t(padded_outputs) * depth);

  const int blocks = padded_outputs / alignment;
  threads = std::clamp<int64_t>(int64_t(outputs) * depth >> 17, 1, threads);
  const auto pack_share = [&](int thread) {
    std::vector<Floats4> padded((depth + 3) / 4);
    std::vector<int8_t> quantized(depth);
    float* row = reinterpret_cast<float*>(padded.data());
    const int first = blocks * thread / threads, last = blocks * (thread + 1) / threads;
    for (int output = first * alignment; output < last * alignment; ++output) {
      output < outputs ? std::copy_n(rows[output], inputs, row) : std::fill_n(row, inputs, 0.f);
      if (balance) balance->level_weights(row, row);
      int8 ? pack_int8(output, row, quantized.data()) : pack_float(output, row);
    }
  };
  std::vector<std::jthread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(pack_share, thread);
  pack_share(0);
  others.clear();
  if (std::ranges::any_of(scales, [](float scale) { return std::isnan(scale); }))
    throw std::invalid_argument("expected finite weights");
}

void PackedMatrix::pack_float(int output, const float* row) {
  float* panel = static_cast<float*>(weights.get()) + size_t(output / kPanel) * kPanel * depth;
  for (int i = 0; i < depth; ++i) {
    panel[i * kPanel + output % kPanel] = row[i];
    if (!std::isfinite(row[i])) scales[output] = NAN;
  }
}

void PackedMatrix::pack_int8(int output, const float* row, int8_t* quantized) {
  const int count = depth;
  scales[output] = quantize_weights(reinterpret_cast<const Floats4*>(row), count, quantized);
  int total = 0;
  for (int i = 0; i < count; ++i) total += quantized[i];
  sums[output] = total;
  int8_t* panel = static_cast<int8_t*>(weights.get()) + size_t(output / kPanel) * kPanel * count;
  for (int i = 0; i < count; i += 4)
    std::memcpy(panel + i * kPanel + output % kPanel * 4, quantized + i, 4);
  if (!sparse_weights) return;
  const int strip = kernels().sparse_strip, lanes = kernels().lanes, within = output % (4 * lanes);
  int8_t* column = static_cast<int8_t*>(sparse_weights.get()) +
                   size_t(output / strip) * strip * count + (output % strip - within) +
                   within % lanes * 4 + within / lanes;
  for (int i = 0; i < count; ++i) column[size_t(i) * strip] = quantized[i];
}

}  // namespace knnmt::cpu
