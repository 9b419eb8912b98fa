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
  // Does an op that only adds, or else returns what it would add, for the next kernel to add.
  const BFloat16* add_or_defer(const LinearOp& op);

  // Where the very next kernel should put a packed copy of the `rows` that it writes to `values`,
  // if anywhere. A linear layer that follows at once then needs no kernel to pack them.
  PackedRows offer(const float* values, int rows, int width, Precision precision);

  // A place in the last output, in the form that it was given for attention.
  Activations find(const float* values) const;

 private:
  // Where a product goes: [rows, padded outputs], after a ReLU if `rectified`.
  struct Target {
    void* data;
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
    const void *weights, *bias, *input;
    void* output;
    float kept;  // the share of the output's old value

    void run(cudaStream_t stream) const;
    friend void start(const Product& product, cudaStream_t stream) { product.run(stream); }
  };

  // The packed form of `rows` rows of `values`, good until the queue's clock moves past `time`.
  struct Offer {
    PackedRows packed;
    const float* values = nullptr;
    int rows = 0;
    uint64_t time = 0;
  };

  bool is_offered(const LinearOp& op) const;
  bool takes_few_rows(const LinearOp& op) const;
  PackedRows packed_input(const LinearOp& op);
  PackedRows reserve_packed(int rows, int width, Precision precision);
  // The op's norm, matrix and bias. The target stands in for the rest of it.
  void multiply(const LinearOp& op, Target target);
  Plan plan(const PackedMatrix& matrix, int rows, Target target, const void* bias) const;

  template <class Value>
  void set(const Plan& plan, int attribute, Value value) const {
    cublas_.check(
        cublas_.MatmulDescSetAttribute(plan.description.get(), attribute, &value, sizeof value));
  }

  Stream& stream_;
  Queue& queue_;
  const CublasLt& cublas_ = cublas();
  Buffer handle_, preference_, workspace_;
  std::map<std::tuple<int, int, int, Precision, Precision, bool, bool>, Plan> plans_;
  Scratch<char> packed_bytes_;
  Scratch<float> products_;
  Scratch<BFloat16> rectified_, addend_;
  Offer offer_;
  const float* narrowed_ = nullptr;  // the last output, if it was written in bfloat16
};

}  // namespace knnmt::cuda
