#include "cuda/linear.h"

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

int packed_stride(int width) { return round_up(width, kDepthAlignment); }

const PackedMatrix& packed(const LinearOp& op) {
  return static_cast<const PackedMatrix&>(*op.matrix);
}

// Whether its product can be written straight to rows of bfloat16.
bool may_narrow(const PackedMatrix& matrix) {
  return matrix.precision == Precision::kBFloat16 && matrix.padded_outputs == matrix.outputs;
}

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

PackedRows Multiplier::offer(const float* values, int rows, int width, Precision precision) {
  if (are_few(rows, width, precision)) return {};
  const PackedRows packed = reserve_packed(rows, width, precision);
  offer_ = {packed, values, rows, queue_.clock() + 1};
  return packed;
}

bool Multiplier::is_offered(const LinearOp& op) const {
  return !op.norm && offer_.time == queue_.clock() && offer_.values == op.input &&
         offer_.rows >= op.rows && offer_.packed.width == op.matrix->inputs &&
         offer_.packed.precision == packed(op).precision;
}

PackedRows Multiplier::packed_input(const LinearOp& op) {
  if (is_offered(op)) return offer_.packed;
  const int width = op.matrix->inputs;
  const PackedRows input = reserve_packed(op.rows, width, packed(op).precision);
  const NormWeights norm = op.norm ? *op.norm : NormWeights{.width = width};
  queue_.push(normalize({norm, op.input, op.rows, nullptr, input}));
  return input;
}

Activations Multiplier::find(const float* values) const {
  if (!narrowed_) return {values};
  return {reinterpret_cast<const BFloat16*>(narrowed_) + (values - narrowed_),
          Precision::kBFloat16};
}

// cuBLAS is column-major, so it is asked for the output's transpose: weights * input^T.
Multiplier::Plan Multiplier::plan(const PackedMatrix& matrix, int rows, Target target,
                                  const void* bias) const {
  const int outputs = matrix.padded_outputs, depth = matrix.depth;
  const auto layout = [&](Precision precision, int height, int columns, int stride) {
    return make(cublas_.MatrixLayoutCreate, cublas_.MatrixLayoutDestroy, cuda_type(precision),
                height, columns, stride);
  };
  Plan plan{
      make(cublas_.MatmulDescCreate, cublas_.MatmulDescDestroy, CublasLt::kCompute32F, CUDA_R_32F),
      layout(matrix.precision, depth, outputs, depth),
      layout(matrix.precision, depth, rows, depth),
      layout(target.precision, outputs, rows, outputs),
      {}};
  set(plan, CublasLt::kTransposeA, CublasLt::kTranspose);
  if (const int epilogue = (target.rectified ? CublasLt::kRelu : 0) + (bias ? CublasLt::kBias : 0))
    set(plan, CublasLt::kEpilogue, epilogue);
  if (bias) set(plan, CublasLt::kBiasPointer, bias);  // the choice depends on its alignment
  int found = 0;
  cublas_.check(cublas_.MatmulAlgoGetHeuristic(handle_.get(), plan.description.get(),
                                               plan.weights_layout.get(), plan.input_layout.get(),
                                               plan.output_layout.get(), plan.output_layout.get(),
                                               preference_.get(), 1, &plan.choice, &found));
  if (!found) throw DeviceError("cuBLASLt has no kernel for this model. Use the device cpu.");
  return plan;
}

void Multiplier::multiply(const LinearOp& op, Target target) {
  const PackedMatrix& matrix = packed(op);
  const PackedRows input = packed_input(op);
  const void* bias =
      (target.precision == Precision::kFloat32 ? matrix.bias : matrix.narrow_bias).get();
  const auto shape = std::tuple(matrix.padded_outputs, matrix.depth, op.rows, matrix.precision,
                                target.precision, target.rectified, bias != nullptr);
  auto found = plans_.find(shape);
  if (found == plans_.end())
    found = plans_.emplace(shape, plan(matrix, op.rows, target, bias)).first;
  queue_.push(Product{this, &found->second, matrix.weights.get(), bias, input.data, target.data,
                      target.adds ? 1.f : 0.f});
}

void Multiplier::Product::run(cudaStream_t stream) const {
  const float one = 1;
  void* layout = plan->output_layout.get();
  if (bias) owner->set(*plan, CublasLt::kBiasPointer, bias);
  owner->cublas_.check(owner->cublas_.Matmul(
      owner->handle_.get(), plan->description.get(), &one, weights, plan->weights_layout.get(),
      input, plan->input_layout.get(), &kept, output, layout, output, layout,
      plan->choice.algorithm, owner->workspace_.get(), kWorkspaceBytes, stream));
}

bool Multiplier::takes_few_rows(const LinearOp& op) const {
  return are_few(op.rows, op.matrix->inputs, packed(op).precision) && !is_offered(op);
}

void Multiplier::linear(const LinearOp& op) {
  const PackedMatrix& matrix = packed(op);
  const Precision precision = matrix.precision;
  const int rows = op.rows, outputs = matrix.outputs;
  narrowed_ = nullptr;
  if (takes_few_rows(op)) {
    return queue_.push(multiply_few_rows(
        {static_cast<const BFloat16*>(matrix.weights.get()),
         static_cast<const float*>(matrix.bias.get()), outputs, matrix.inputs, matrix.depth,
         op.norm ? *op.norm : NormWeights{}, op.input, rows, op.activation, op.write, op.output}));
  }

  const bool fits = matrix.padded_outputs == outputs && uintptr_t(op.output) % kAlignment == 0;
  const bool narrows = op.write == Write::kStore && may_narrow(matrix);
  if (narrows && op.reader == Reader::kNextLinear && op.activation == Activation::kRelu &&
      packed_stride(outputs) == outputs) {
    BFloat16* rectified = rectified_.reserve(stream_, size_t(rows) * outputs);
    multiply(op, {rectified, precision, true});
    offer_ = {{rectified, outputs, outputs, precision}, op.output, rows, queue_.clock()};
    return;
  }
  if (fits && op.activation == Activation::kNone && op.write != Write::kMultiply) {
    if (narrows && op.reader == Reader::kAttention) narrowed_ = op.output;
    const Precision type = narrowed_ ? precision : Precision::kFloat32;
    return multiply(op, {op.output, type, false, op.write == Write::kAdd});
  }
  float* product = products_.reserve(stream_, size_t(rows) * matrix.padded_outputs);
  multiply(op, {product, Precision::kFloat32});
  const PackedRows next =
      op.reader == Reader::kNextLinear ? offer(op.output, rows, outputs, precision) : PackedRows{};
  queue_.push(finish(
      {product, rows, outputs, matrix.padded_outputs, op.activation, op.write, op.output, next}));
}

const BFloat16* Multiplier::add_or_defer(const LinearOp& op) {
  if (takes_few_rows(op) || !may_narrow(packed(op))) {
    linear(op);
    return nullptr;
  }
  BFloat16* addend = addend_.reserve(stream_, size_t(op.rows) * op.matrix->outputs);
  multiply(op, {addend, Precision::kBFloat16});
  return addend;
}

}  // namespace knnmt::cuda
