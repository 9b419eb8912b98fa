#include "cuda/matrix.h"

#include <algorithm>

namespace knnmt::cuda {
namespace {

constexpr int kOutputAlignment = 8;

template <class Element>
Buffer pack(std::span<const LinearView> parts, size_t rows, size_t depth) {
  std::vector<Element> packed(rows * depth);
  Element* row = packed.data();
  for (const LinearView& part : parts) {
    for (size_t i = 0; i < size_t(part.outputs); ++i, row += depth) {
      const float* weights = part.weight + i * part.inputs;
      if (!std::all_of(weights, weights + part.inputs, [](float x) { return std::isfinite(x); }))
        throw std::invalid_argument("expected finite weights");
      for (int j = 0; j < part.inputs; ++j) row[j] = narrow<Element>(weights[j]);
    }
  }
  return to_device(packed.data(), packed.size() * sizeof(Element));
}

template <class Element>
Buffer pack_bias(std::span<const LinearView> parts, size_t size) {
  std::vector<Element> packed(size);
  Element* place = packed.data();
  for (const LinearView& part : parts) {
    if (part.bias) std::transform(part.bias, part.bias + part.outputs, place, narrow<Element>);
    place += part.outputs;
  }
  return to_device(packed.data(), size * sizeof(Element));
}

}  // namespace

PackedMatrix::PackedMatrix(std::span<const LinearView> parts, Precision precision)
    : precision(precision) {
  inputs = parts[0].inputs;
  for (const LinearView& part : parts) outputs += part.outputs;
  padded_outputs = round_up(outputs, kOutputAlignment);
  depth = round_up(inputs, kDepthAlignment);
  weights = precision == Precision::kFloat32 ? pack<float>(parts, padded_outputs, depth)
                                             : pack<BFloat16>(parts, padded_outputs, depth);
  if (std::ranges::none_of(parts, [](const auto& part) { return part.bias; })) return;
  bias = pack_bias<float>(parts, padded_outputs);
  narrow_bias = pack_bias<BFloat16>(parts, padded_outputs);
}

}  // namespace knnmt::cuda
