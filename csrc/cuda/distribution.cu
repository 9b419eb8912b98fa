// The kernels that write whole distributions: the fused kernel's dense form, and ensembles' means.
#include "cuda/distribution.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kMostDenseThreads = 1024;

// With wide blocks few rows are under way at once, so more of each is cached for its second pass.
int dense_threads(int vocabulary) { return vocabulary < 16384 ? 256 : kMostDenseThreads; }

template <class Element>
__global__ void __launch_bounds__(kMostDenseThreads) mix_kernel(DenseOp op) {
  __shared__ Votes votes;
  __shared__ Candidate voted[kMaxNeighbors];
  const int row = blockIdx.x;
  const Softmax<Element> model(op.logits.at<Element>(row), op.vocabulary, 1, op.normalized);
  const int found = votes.gather(model, op.k, [&](int i, float& distance, int32_t& token) {
    distance = op.distances.real(row, i);
    token = op.token(row, i);
  });
  const Mix mix{found ? op.weight_of(row) : 0, 1 / op.temperature};
  votes.count(op.k, mix, voted);
  write_mixed(model, mix.weight, voted, op.k, op.output.at<float>(row));
}

__global__ void __launch_bounds__(kMostDenseThreads) average_kernel(AverageOp op) {
  const size_t first = size_t(blockIdx.x) * op.vocabulary;
  const float temperature = op.rows.data[blockIdx.x].temperature;
  const Softmax<float> member(op.logits + first, op.vocabulary, temperature);
  const float factor = op.member + 1 == op.members ? temperature : 1;
  float* mean = op.mean + first;
  for (int token = threadIdx.x; token < op.vocabulary; token += blockDim.x) {
    const float own = member.log_prob(token);
    mean[token] = factor * (op.member ? log_add(mean[token], own) : own);
  }
}

}  // namespace

Launch<DenseOp> mix(const DenseOp& op) {
  void (*kernel)(DenseOp) = mix_kernel<float>;
  if (op.logits.type == Number::kFloat16) kernel = mix_kernel<Float16>;
  if (op.logits.type == Number::kBFloat16) kernel = mix_kernel<BFloat16>;
  return {kernel, dim3(op.rows), dense_threads(op.vocabulary), op};
}

Launch<AverageOp> average(const AverageOp& op) {
  return {average_kernel, dim3(op.rows.count), dense_threads(op.vocabulary), op};
}

}  // namespace knnmt::cuda
