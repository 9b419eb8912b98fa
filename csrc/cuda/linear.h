// Linear layers: cuBLASLt for the product and our kernels before and after, or for a few rows one
// kernel of ours.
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

  // Where the very next kernel should put a packed copy of the `rows` that it writes to `values`,
  // if anywhere. A linear layer that follows at once then needs no kernel to pack them.
  PackedRows offer(const float* values, int rows, int width, Precision precision);

  // A place in the last output, in the form that it was given for attention.
  Activations find(const float* values) const;

 private:
  // Where a product goes: [rows, stride], after a ReLU if `rectified`.
  struct Target {
    void* data;
    int stride;
    Precision precision;
    bool rectified = false;
    bool adds = false;
  };

  struct Plan {
    Buffer description, weights_layout, input_layout, output_layout;
    CublasLt::Choice choice;
  };

  struct Product {
    const Multiplier* owner;
    const Plan* plan;
    const void *weights, *input;
    void* output;
    float kept;  // the share of the output's old value

    void run(cudaStream_t stream) const;
    friend void start(const Product& product, cudaStream_t stream) { product.run(stream); }
  };

  // Packed rows whose padding is written once, since cuBLASLt writes only their values.
  struct Padded {
    Scratch<BFloat16> values;
    int rows = 0;
  };

  // The packed form of `rows` rows of `values`, good until the queue's clock moves past `time`.
  struct Offer {
    PackedRows packed;
    const float* values = nullptr;
    int rows = 0;
    uint64_t time = 0;
  };

  bool is_offered(const LinearOp& op, Precision precision) const;
  PackedRows packed_input(const LinearOp& op, Precision precision);
  PackedRows padded_rows(int rows, int width);
  PackedRows reserve_packed(int rows, int width, Precision precision);
  void multiply(const PackedMatrix& matrix, const PackedRows& input, int rows, Target target);
  Plan plan(const PackedMatrix& matrix, const PackedRows& input, int rows, Target target) const;

  Stream& stream_;
  Queue& queue_;
  const CublasLt& cublas_ = cublas();
  Buffer handle_, preference_, workspace_;
  std::map<std::tuple<int, int, int, int, Precision, int, Precision, bool>, Plan> plans_;
  Scratch<char> packed_bytes_;
  Scratch<float> products_;
  std::map<int, Padded> padded_;  // by width
  Offer offer_;
  const float* narrowed_ = nullptr;  // the last output, if it was written in bfloat16
};

}  // namespace knnmt::cuda
