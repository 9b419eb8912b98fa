#pragma once

#include "cuda/linear.h"
#include "cuda/memory.h"

namespace knnmt::cuda {

// To be made, used and dropped on one thread.
class CudaStream : public Stream {
 public:
  explicit CudaStream(Precision precision) : precision_(precision) {}

  Buffer allocate(size_t bytes) override { return queue.allocate(bytes); }
  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void upload_all(std::span<const Transfer> transfers) override { queue.upload(transfers); }
  void download_all(std::span<const Transfer> transfers) override { queue.download(transfers); }

  void embed(const EmbedOp& op) override { queue.push(cuda::embed(op)); }
  void normalize(const NormWeights& norm, const float* input, int rows, float* output) override;
  void linear(const LinearOp& op) override { multiplier_.linear(op); }
  void add_and_normalize(const LinearOp& op, const NormWeights& norm) override;
  void cache(const CacheOp& op) override;
  void attend(const AttentionOp& op) override { attend(op, {}); }
  void cache_and_attend(const CacheOp& own, const AttentionOp& op) override;
  void average(const AverageOp& op) override { queue.push(cuda::average(op)); }

  void retrieve(const Memory& memory, const Query& query, const Neighbors& found) override;
  void select(const SelectOp& op) override { queue.push(cuda::select(op)); }

  void list_rows(ActiveBeams beams, const int32_t* entries, Row* rows) override {
    queue.push(cuda::list_rows({beams, entries, rows}));
  }
  void advance(ActiveBeams beams, const Candidate* candidates, int stride, int32_t* live) override {
    queue.push(cuda::advance({beams, candidates, stride, live}));
  }

  Queue queue;

 private:
  void attend(const AttentionOp& op, Activations fresh);

  Precision precision_;
  Multiplier multiplier_{*this, queue};
  Retriever retriever_{*this, queue};
};

// `rows` is how many decoder rows a step should have.
std::unique_ptr<Device> make_device(Precision precision, int rows);

}  // namespace knnmt::cuda
