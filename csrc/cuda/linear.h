// Linear layers: our kernels before and after, and cuBLASLt for the product.
#pragma once

#include <tuple>

#include "cuda/cublas.h"
#include "cuda/matrix.h"
#include "cuda/queue.h"

namespace knnmt::cuda {

class Multiplier {
 public:
  Multiplier(Stream& stream, Queue& queue);

  void linear(const LinearOp& op);

  // Where the very next kernel should put a packed copy of the `rows` that it writes to `values`.
  // A linear layer that follows at once then needs no kernel to pack them.
  PackedRows offer(const float* values, int rows, int width, Precision precision);

 private:
  struct Plan {
    Buffer weights_layout, input_layout, output_layout;
    CublasLt::Choice choice;
  };

  struct Product {
    const Multiplier* owner;
    const Plan* plan;
    const void *weights, *input;
    float* output;
    float kept;  // the share of the output's old value

    void run(cudaStream_t stream) const;
    friend void start(const Product& product, cudaStream_t stream) { product.run(stream); }
  };

  PackedRows packed_input(const LinearOp& op, Precision precision);
  const Plan& plan(const PackedMatrix& matrix, const PackedRows& input, int rows);

  Stream& stream_;
  Queue& queue_;
  const CublasLt& cublas_ = cublas();
  Buffer handle_, description_, preference_, workspace_;
  std::map<std::tuple<int, int, int, int, Precision>, Plan> plans_;
  Scratch<char> packed_bytes_;
  Scratch<float> products_;

  PackedRows packed_;
  const float* packed_values_ = nullptr;
  int packed_rows_ = 0;
  uint64_t packed_at_ = 0;  // the queue's clock
};

}  // namespace knnmt::cuda
