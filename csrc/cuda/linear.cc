#include "cuda/linear.h"

namespace knnmt::cuda {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr uint32_t kAlignment = 16;

template <class Create, class Destroy, class... Arguments>
Buffer make(Create create, Destroy destroy, Arguments... arguments) {
  CublasLt::Object object;
  cublas().check(create(&object, arguments...));
  return Buffer(object, destroy);
}

}  // namespace

Multiplier::Multiplier(Stream& stream, Queue& queue)
    : stream_(stream),
      queue_(queue),
      handle_(make(cublas_.Create, cublas_.Destroy)),
      description_(make(cublas_.MatmulDescCreate, cublas_.MatmulDescDestroy, CublasLt::kCompute32F,
                        CUDA_R_32F)),
      preference_(make(cublas_.MatmulPreferenceCreate, cublas_.MatmulPreferenceDestroy)),
      workspace_(queue.allocate(kWorkspaceBytes)) {
  cublas_.check(cublas_.MatmulDescSetAttribute(description_.get(), CublasLt::kTransposeA,
                                               &CublasLt::kTranspose, sizeof(int32_t)));
  const auto prefer = [&](int attribute, auto value) {
    cublas_.check(
        cublas_.MatmulPreferenceSetAttribute(preference_.get(), attribute, &value, sizeof value));
  };
  prefer(CublasLt::kMaxWorkspace, kWorkspaceBytes);
  for (int i = 0; i < 4; ++i) prefer(CublasLt::kMinAlignmentOfA + i, kAlignment);
}

PackedRows Multiplier::offer(const float* values, int rows, int width, Precision precision) {
  const int stride = round_up(width + kBiasTerms, kDepthAlignment);
  void* data = packed_bytes_.reserve(stream_, size_t(rows) * stride * element_bytes(precision));
  packed_values_ = values;
  packed_rows_ = rows;
  packed_at_ = queue_.clock() + 1;
  return packed_ = {data, width, stride, precision};
}

PackedRows Multiplier::packed_input(const LinearOp& op, Precision precision) {
  const int width = op.matrix->inputs;
  if (op.norm || packed_at_ != queue_.clock() || packed_values_ != op.input ||
      packed_rows_ < op.rows || packed_.width != width || packed_.precision != precision) {
    const NormWeights norm = op.norm ? *op.norm : NormWeights{.width = width};
    const PackedRows packed = offer(nullptr, op.rows, width, precision);
    queue_.push(normalize({norm, op.input, op.rows, nullptr, packed}));
  }
  return packed_;
}

// cuBLAS is column-major, so it is asked for the output's transpose: weights * input^T.
const Multiplier::Plan& Multiplier::plan(const PackedMatrix& matrix, const PackedRows& input,
                                         int rows) {
  const int outputs = matrix.padded_outputs, depth = matrix.depth;
  const auto shape = std::tuple(outputs, depth, input.stride, rows, matrix.precision);
  if (const auto found = plans_.find(shape); found != plans_.end()) return found->second;
  const auto layout = [&](cudaDataType type, int height, int columns, int stride) {
    return make(cublas_.MatrixLayoutCreate, cublas_.MatrixLayoutDestroy, type, height, columns,
                stride);
  };
  const cudaDataType type = matrix.precision == Precision::kFloat32 ? CUDA_R_32F : CUDA_R_16BF;
  Plan plan{layout(type, depth, outputs, depth),
            layout(type, depth, rows, input.stride),
            layout(CUDA_R_32F, outputs, rows, outputs),
            {}};
  int found = 0;
  cublas_.check(cublas_.MatmulAlgoGetHeuristic(handle_.get(), description_.get(),
                                               plan.weights_layout.get(), plan.input_layout.get(),
                                               plan.output_layout.get(), plan.output_layout.get(),
                                               preference_.get(), 1, &plan.choice, &found));
  if (!found) throw DeviceError("cuBLASLt has no kernel for this model. Use the device cpu.");
  return plans_.emplace(shape, std::move(plan)).first->second;
}

void Multiplier::Product::run(cudaStream_t stream) const {
  const float one = 1;
  void* layout = plan->output_layout.get();
  owner->cublas_.check(owner->cublas_.Matmul(
      owner->handle_.get(), owner->description_.get(), &one, weights, plan->weights_layout.get(),
      input, plan->input_layout.get(), &kept, output, layout, output, layout,
      plan->choice.algorithm, owner->workspace_.get(), kWorkspaceBytes, stream));
}

void Multiplier::linear(const LinearOp& op) {
  const auto& matrix = static_cast<const PackedMatrix&>(*op.matrix);
  const PackedRows input = packed_input(op, matrix.precision);
  const bool plain = op.activation == Activation::kNone && op.write != Write::kMultiply;
  const bool direct = (plain || op.write == Write::kStore) &&
                      matrix.padded_outputs == matrix.outputs &&
                      uintptr_t(op.output) % kAlignment == 0;
  float* product =
      direct ? op.output : products_.reserve(stream_, size_t(op.rows) * matrix.padded_outputs);
  queue_.push(Product{this, &plan(matrix, input, op.rows), matrix.weights.get(), input.data,
                      product, direct && op.write == Write::kAdd ? 1.f : 0.f});
  if (direct && plain) return;
  // What has been activated or gated goes into the next product.
  const PackedRows packed =
      plain ? PackedRows{} : offer(op.output, op.rows, matrix.outputs, matrix.precision);
  queue_.push(finish({product, op.rows, matrix.outputs, matrix.padded_outputs, op.activation,
                      op.write, op.output, packed}));
}

}  // namespace knnmt::cuda
