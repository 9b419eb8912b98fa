#include "cuda/linear.h"

#include <bit>
#include <utility>

namespace knnmt::cuda {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr uint32_t kAlignment = 16;
constexpr int kFewRows = 16;

template <class Create, class Destroy, class... Arguments>
Buffer make(Create create, Destroy destroy, Arguments... arguments) {
  CublasLt::Object object;
  cublas().check(create(&object, arguments...));
  return Buffer(object, destroy);
}

// Whether `multiply_few_rows` takes this input.
bool are_few(int rows, int width, Precision precision) {
  return rows <= kFewRows && width % 8 == 0 && precision == Precision::kBFloat16;
}

int packed_stride(int width) { return round_up(width + kBiasTerms, kDepthAlignment); }

cudaDataType cuda_type(Precision precision) {
  return precision == Precision::kFloat32 ? CUDA_R_32F : CUDA_R_16BF;
}

}  // namespace

Multiplier::Multiplier(Stream& stream, Queue& queue)
    : stream_(stream),
      queue_(queue),
      handle_(make(cublas_.Create, cublas_.Destroy)),
      preference_(make(cublas_.MatmulPreferenceCreate, cublas_.MatmulPreferenceDestroy)),
      workspace_(queue.allocate(kWorkspaceBytes)) {
  const auto prefer = [&](int attribute, auto value) {
    cublas_.check(
        cublas_.MatmulPreferenceSetAttribute(preference_.get(), attribute, &value, sizeof value));
  };
  prefer(CublasLt::kMaxWorkspace, kWorkspaceBytes);
  for (int i = 0; i < 4; ++i) prefer(CublasLt::kMinAlignmentOfA + i, kAlignment);
}

PackedRows Multiplier::reserve_packed(int rows, int width, Precision precision) {
  const int stride = packed_stride(width);
  void* data = packed_bytes_.reserve(stream_, size_t(rows) * stride * element_bytes(precision));
  return {data, width, stride, precision};
}

PackedRows Multiplier::padded_rows(int rows, int width) {
  Padded& own = padded_[width];
  const int stride = packed_stride(width),
            most = std::max<int>(own.rows, std::bit_ceil<unsigned>(rows));
  const PackedRows packed{own.values.reserve(stream_, size_t(most) * stride), width, stride,
                          Precision::kBFloat16};
  if (std::exchange(own.rows, most) < most)
    queue_.push(normalize({{}, nullptr, most, nullptr, packed}));
  return packed;
}

PackedRows Multiplier::offer(const float* values, int rows, int width, Precision precision) {
  if (are_few(rows, width, precision)) return {};
  const PackedRows packed = reserve_packed(rows, width, precision);
  offer_ = {packed, values, rows, queue_.clock() + 1};
  return packed;
}

bool Multiplier::is_offered(const LinearOp& op, Precision precision) const {
  return !op.norm && offer_.time == queue_.clock() && offer_.values == op.input &&
         offer_.rows >= op.rows && offer_.packed.width == op.matrix->inputs &&
         offer_.packed.precision == precision;
}

PackedRows Multiplier::packed_input(const LinearOp& op, Precision precision) {
  if (is_offered(op, precision)) return offer_.packed;
  const int width = op.matrix->inputs;
  const PackedRows packed = reserve_packed(op.rows, width, precision);
  const NormWeights norm = op.norm ? *op.norm : NormWeights{.width = width};
  queue_.push(normalize({norm, op.input, op.rows, nullptr, packed}));
  return packed;
}

Activations Multiplier::find(const float* values) const {
  if (!narrowed_) return {values};
  return {reinterpret_cast<const BFloat16*>(narrowed_) + (values - narrowed_),
          Precision::kBFloat16};
}

// cuBLAS is column-major, so it is asked for the output's transpose: weights * input^T.
Multiplier::Plan Multiplier::plan(const PackedMatrix& matrix, const PackedRows& input, int rows,
                                  Target target) const {
  const int outputs = matrix.padded_outputs, depth = matrix.depth;
  const auto layout = [&](Precision precision, int height, int columns, int stride) {
    return make(cublas_.MatrixLayoutCreate, cublas_.MatrixLayoutDestroy, cuda_type(precision),
                height, columns, stride);
  };
  Plan plan{
      make(cublas_.MatmulDescCreate, cublas_.MatmulDescDestroy, CublasLt::kCompute32F, CUDA_R_32F),
      layout(matrix.precision, depth, outputs, depth),
      layout(matrix.precision, depth, rows, input.stride),
      layout(target.precision, outputs, rows, target.stride),
      {}};
  const auto set = [&](int attribute, int32_t value) {
    cublas_.check(
        cublas_.MatmulDescSetAttribute(plan.description.get(), attribute, &value, sizeof value));
  };
  set(CublasLt::kTransposeA, CublasLt::kTranspose);
  if (target.rectified) set(CublasLt::kEpilogue, CublasLt::kRelu);
  int found = 0;
  cublas_.check(cublas_.MatmulAlgoGetHeuristic(handle_.get(), plan.description.get(),
                                               plan.weights_layout.get(), plan.input_layout.get(),
                                               plan.output_layout.get(), plan.output_layout.get(),
                                               preference_.get(), 1, &plan.choice, &found));
  if (!found) throw DeviceError("cuBLASLt has no kernel for this model. Use the device cpu.");
  return plan;
}

void Multiplier::multiply(const PackedMatrix& matrix, const PackedRows& input, int rows,
                          Target target) {
  const auto shape =
      std::tuple(matrix.padded_outputs, matrix.depth, input.stride, rows, matrix.precision,
                 target.stride, target.precision, target.rectified);
  auto found = plans_.find(shape);
  if (found == plans_.end()) found = plans_.emplace(shape, plan(matrix, input, rows, target)).first;
  queue_.push(Product{this, &found->second, matrix.weights.get(), input.data, target.data,
                      target.adds ? 1.f : 0.f});
}

void Multiplier::Product::run(cudaStream_t stream) const {
  const float one = 1;
  void* layout = plan->output_layout.get();
  owner->cublas_.check(owner->cublas_.Matmul(
      owner->handle_.get(), plan->description.get(), &one, weights, plan->weights_layout.get(),
      input, plan->input_layout.get(), &kept, output, layout, output, layout,
      plan->choice.algorithm, owner->workspace_.get(), kWorkspaceBytes, stream));
}

void Multiplier::linear(const LinearOp& op) {
  const auto& matrix = static_cast<const PackedMatrix&>(*op.matrix);
  const Precision precision = matrix.precision;
  const int rows = op.rows, outputs = matrix.outputs;
  narrowed_ = nullptr;
  if (are_few(rows, matrix.inputs, precision) && !is_offered(op, precision)) {
    return queue_.push(multiply_few_rows(
        {static_cast<const BFloat16*>(matrix.weights.get()), outputs, matrix.inputs, matrix.depth,
         op.norm ? *op.norm : NormWeights{}, op.input, rows, op.activation, op.write, op.output}));
  }

  const PackedRows input = packed_input(op, precision);
  const bool fits = matrix.padded_outputs == outputs && uintptr_t(op.output) % kAlignment == 0;
  const bool may_narrow = fits && op.write == Write::kStore && precision == Precision::kBFloat16;
  if (may_narrow && op.reader == Reader::kNextLinear && op.activation == Activation::kRelu) {
    const PackedRows packed = padded_rows(rows, outputs);
    multiply(matrix, input, rows, {packed.data, packed.stride, precision, true});
    offer_ = {packed, op.output, rows, queue_.clock()};
    return;
  }
  if (fits && op.activation == Activation::kNone && op.write != Write::kMultiply) {
    if (may_narrow && op.reader == Reader::kAttention) narrowed_ = op.output;
    const Precision type = narrowed_ ? precision : Precision::kFloat32;
    return multiply(matrix, input, rows,
                    {op.output, outputs, type, false, op.write == Write::kAdd});
  }
  float* product = products_.reserve(stream_, size_t(rows) * matrix.padded_outputs);
  multiply(matrix, input, rows, {product, matrix.padded_outputs, Precision::kFloat32});
  const PackedRows packed =
      op.reader == Reader::kNextLinear ? offer(op.output, rows, outputs, precision) : PackedRows{};
  queue_.push(finish(
      {product, rows, outputs, matrix.padded_outputs, op.activation, op.write, op.output, packed}));
}

}  // namespace knnmt::cuda
