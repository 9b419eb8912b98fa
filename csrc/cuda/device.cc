#include "cuda/device.h"

#include <mutex>

namespace knnmt::cuda {
namespace {

// While one lane's host thread takes results and admits sentences, the other's kernels run.
constexpr int kLanes = 2;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

void start(const Copy& copy, cudaStream_t stream) {
  check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDeviceToDevice, stream), "copy");
}

class CudaDevice : public Device {
 public:
  CudaDevice(Precision precision, int rows) : precision_(precision), rows_(rows) {}

  std::unique_ptr<Matrix> pack(std::span<const LinearView> parts, Inputs) const override {
    return std::make_unique<PackedMatrix>(parts, precision_);
  }

  // Tied embeddings are copied once.
  Buffer constant(const void* host, size_t bytes) const override {
    const std::lock_guard lock(mutex_);
    std::weak_ptr<void>& known = constants_[{host, bytes}];
    Buffer buffer = known.lock();
    if (!buffer) known = buffer = to_device(host, bytes);
    return buffer;
  }

  size_t cache_element_bytes() const override { return element_bytes(precision_); }

  BatchLimits limits() const override {
    return {.decoder_rows = rows_, .source_tokens = 24 * rows_, .encoder_tokens = 4 * rows_};
  }

  int lanes() const override { return kLanes; }

  std::unique_ptr<Stream> open(Team&, int) const override {
    return std::make_unique<CudaStream>(precision_);
  }

 private:
  Precision precision_;
  int rows_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<const void*, size_t>, std::weak_ptr<void>> constants_;
};

}  // namespace

void CudaStream::upload(void* to, const void* from, size_t bytes) {
  const Transfer transfer{to, from, bytes};
  queue.upload({&transfer, 1});
}

void CudaStream::download(void* to, const void* from, size_t bytes) {
  const Transfer transfer{to, from, bytes};
  queue.download({&transfer, 1});
}

void CudaStream::copy(void* to, const void* from, size_t bytes) {
  queue.push(Copy{to, from, bytes});
}

void CudaStream::normalize(const NormWeights& norm, const float* input, int rows, float* output) {
  const PackedRows packed = multiplier_.offer(output, rows, norm.width, precision_);
  queue.push(cuda::normalize({norm, input, rows, output, packed}));
}

void CudaStream::add_and_normalize(const LinearOp& op, const NormWeights& norm) {
  const BFloat16* addend = multiplier_.add_or_defer(op);
  const PackedRows packed = multiplier_.offer(op.output, op.rows, norm.width, precision_);
  queue.push(cuda::normalize({norm, op.output, op.rows, op.output, packed, addend}));
}

void CudaStream::cache(const CacheOp& op) {
  queue.push(cuda::cache({op, multiplier_.find(op.input)}, precision_));
}

void CudaStream::cache_and_attend(const CacheOp& own, const AttentionOp& op) {
  if (!op.rows.independent) return Stream::cache_and_attend(own, op);
  attend(op, multiplier_.find(own.input));
}

void CudaStream::attend(const AttentionOp& op, Activations fresh) {
  if (op.head_width > kMaxHeadWidth) {
    throw DeviceError("On the GPU, attention heads may be up to " + std::to_string(kMaxHeadWidth) +
                      " wide, and this model's are " + std::to_string(op.head_width) +
                      ". Use the device cpu.");
  }
  AttendOp both{op, precision_, multiplier_.find(op.queries), fresh, {}};
  if (op.mean_weights) queue.push(average_attention(both));
  both.packed = multiplier_.offer(op.output, op.rows.count, op.heads * op.head_width, precision_);
  queue.push(cuda::attend(both));
}

void CudaStream::retrieve(const Memory& memory, const Query& query, const Neighbors& found) {
  const auto* own = dynamic_cast<const DeviceMemory*>(&memory);
  if (!own) throw std::invalid_argument("expected a memory that was prepared for the GPU");
  retriever_.retrieve(*own, query, found);
}

std::unique_ptr<Device> make_device(Precision precision, int rows) {
  return std::make_unique<CudaDevice>(precision, rows);
}

}  // namespace knnmt::cuda
