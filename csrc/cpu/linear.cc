#include "cpu/linear.h"

#include <utility>

#include "cpu/kernels.h"

namespace knnmt::cpu {
namespace {

constexpr int kRowGrain = 16;
// Multiply-adds that are worth handing to another thread.
constexpr int kProductGrain = 1 << 16;
// The sparse product wins while at most one input in this many is not zero.
constexpr int kSparseBreakEven = 4;

struct Buffers {
  HostScratch<float> normalized;
  HostScratch<uint8_t> bytes;
  HostScratch<RowScale> scales;
  HostScratch<uint32_t> terms;
  HostScratch<SparseRow> sparse_rows;
};

thread_local Buffers buffers;

const float* normalized_rows(const LinearOp& op, Helpers helpers) {
  if (!op.norm) return op.input;
  const size_t width = op.matrix->inputs;
  float* output = buffers.normalized.reserve(op.rows * width);
  helpers.share(op.rows, kRowGrain, [&](int first, int last) {
    for (int row = first; row < last; ++row)
      kernels().normalize(*op.norm, op.input + row * width, output + row * width);
  });
  return output;
}

// Gives `product` int8 inputs, and returns whether they are in the sparse form.
bool quantize_rows(const LinearOp& op, const PackedMatrix& matrix, Helpers helpers,
                   Product& product) {
  const Kernels& simd = kernels();
  const size_t width = matrix.inputs, depth = matrix.depth, term_stride = depth + 16;
  const bool may_be_sparse = matrix.sparse_weights != nullptr;
  uint8_t* bytes = buffers.bytes.reserve(op.rows * depth);
  RowScale* scales = buffers.scales.reserve(op.rows);
  uint32_t* terms = buffers.terms.reserve(may_be_sparse ? op.rows * term_stride : 0);
  SparseRow* sparse_rows = buffers.sparse_rows.reserve(op.rows);
  std::atomic<size_t> nonzero = 0;
  helpers.share(op.rows, kRowGrain, [&](int first, int last) {
    size_t used = 0;
    for (int row = first; row < last; ++row) {
      const float* input = op.input + row * width;
      float* changed = buffers.normalized.reserve(width);
      if (op.norm) simd.normalize(*op.norm, std::exchange(input, changed), changed);
      if (matrix.balance) matrix.balance->scale_inputs(std::exchange(input, changed), changed);
      scales[row] = simd.quantize(input, width, bytes + row * depth);
      if (!may_be_sparse) continue;
      uint32_t* own = terms + first * term_stride + used;
      sparse_rows[row] = {own, simd.list_terms(bytes + row * depth, depth, own)};
      used += sparse_rows[row].count;
    }
    nonzero += used;
  });
  const bool sparse = may_be_sparse && nonzero * kSparseBreakEven <= op.rows * depth;
  product.input = sparse ? static_cast<const void*>(sparse_rows) : bytes;
  product.row_scales = scales;
  return sparse;
}

}  // namespace

void linear(const LinearOp& op, Helpers helpers) {
  const Kernels& simd = kernels();
  const auto& matrix = static_cast<const PackedMatrix&>(*op.matrix);
  Product product{.rows = op.rows,
                  .depth = matrix.depth,
                  .input = nullptr,
                  .weights = matrix.weights.get(),
                  .bias = matrix.bias.data(),
                  .row_scales = nullptr,
                  .column_scales = matrix.scales.data(),
                  .column_sums = matrix.sums.data(),
                  .output = op.output,
                  .outputs = matrix.outputs,
                  .activation = op.activation,
                  .write = op.write};
  auto multiply = simd.multiply_int8;
  int unit = kOutputAlignment;
  if (matrix.precision == Precision::kFloat32) {
    product.input = normalized_rows(op, helpers);
    multiply = simd.multiply_float;
  } else if (quantize_rows(op, matrix, helpers, product)) {
    product.weights = matrix.sparse_weights.get();
    multiply = simd.multiply_sparse;
    unit = simd.sparse_strip;
  }
  const int grain = kProductGrain / (int64_t(unit) * matrix.depth * op.rows);
  helpers.share(matrix.padded_outputs / unit, grain,
                [&](int first, int last) { multiply(product, first * unit, last * unit); });
}

}  // namespace knnmt::cpu
