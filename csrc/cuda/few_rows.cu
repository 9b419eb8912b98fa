// A linear layer for one sentence's rows in one kernel: norm, product, bias and activation.
// A block takes 16 outputs of 8 rows, which is one tile of the tensor cores, and its warps split
// the depth. The weights are on their way before the kernel that writes the input has ended.
#include "cuda/layer.cuh"
#include "cuda/tile.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kTileOutputs = 16, kTileRows = 8;
constexpr int kStretch = 4 * kRun;  // the columns of the four lanes that share a row
constexpr int kStretchesAhead = 4;
constexpr int kMostTileWarps = 16;

__global__ void __launch_bounds__(kMostTileWarps* kWarp) few_rows_kernel(FewRowsOp op) {
  __shared__ RowNorm norms[kTileRows];
  __shared__ float partial[kMostTileWarps][kTileRows][kTileOutputs];
  const int first_output = blockIdx.x * kTileOutputs, first_row = blockIdx.y * kTileRows;
  const int group = lane() / 4, place = lane() % 4, warps = blockDim.x / kWarp;
  const int stride = warps * kStretch;
  // A tile that overhangs repeats the last row or output, and is cut when it is written.
  const auto input_row = [&](int i) {
    return op.input + min(first_row + i, op.rows - 1) * op.inputs;
  };

  Pairs weights[kStretchesAhead][2];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2 * kStretchesAhead; ++i) {
      const size_t output = min(first_output + group + i % 2 * 8, op.outputs - 1);
      const int column = min(first + i / 2 * stride, op.depth - kStretch) + place * kRun;
      weights[i / 2][i % 2] = load_run(op.weights + output * op.depth + column);
    }
  };
  fetch(warp() * kStretch);
  const int row = threadIdx.x / kTileOutputs, output = threadIdx.x % kTileOutputs;
  const float bias = op.bias ? op.bias[min(first_output + output, op.outputs - 1)] : 0;
  follow_earlier_kernels();

  const bool writes =
      row < min(kTileRows, op.rows - first_row) && first_output + output < op.outputs;
  const size_t at = size_t(first_row + row) * op.outputs + first_output + output;
  const float old = writes && op.write != Write::kStore ? op.output[at] : 0;
  RowNorm norm{};
  if (op.norm.gain) {
    const auto for_parts = [&](auto visit) {
#pragma unroll 4
      for (int column = 4 * lane(); column < op.inputs; column += 4 * kWarp)
        visit(column, load<4>(input_row(warp()) + column));
    };
    if (warp() < kTileRows) norm = RowNorm::of(op.norm, for_parts);
    if (warp() < kTileRows && lane() == 0) norms[warp()] = norm;
    __syncthreads();
    norm = norms[group];
  }

  float sums[4] = {};
  for (int first = warp() * kStretch; first < op.depth;) {
    Vector<float, kRun> runs[kStretchesAhead];
    // Columns beyond the input's repeat its last, which the weights' zeros cancel.
    const auto inside = [&](int i) {
      return min(first + i * stride + place * kRun, op.inputs - kRun);
    };
#pragma unroll
    for (int i = 0; i < kStretchesAhead; ++i) runs[i] = load<kRun>(input_row(group) + inside(i));
    if (op.norm.gain) {
#pragma unroll
      for (int i = 0; i < kStretchesAhead; ++i) runs[i] = norm.apply(op.norm, inside(i), runs[i]);
    }
#pragma unroll
    for (int i = 0; i < kStretchesAhead; ++i) {
      if (first + i * stride >= op.depth) break;
      multiply_runs(weights[i][0], weights[i][1], to_pairs(runs[i]), sums);
    }
    first += kStretchesAhead * stride;
    if (first < op.depth) fetch(first);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp()][2 * place + i % 2][group + i / 2 * 8] = sums[i];
  __syncthreads();
  if (!writes) return;
  float sum = bias;
  for (int i = 0; i < warps; ++i) sum += partial[i][row][output];
  op.output[at] = written(op.write, old, activate(op.activation, sum));
}

}  // namespace

Launch<FewRowsOp> multiply_few_rows(const FewRowsOp& op) {
  const int wanted = pieces(op.depth, kStretch * kStretchesAhead);
  const int warps = min(max(wanted, kTileRows), kMostTileWarps);
  return {few_rows_kernel, dim3(pieces(op.outputs, kTileOutputs), pieces(op.rows, kTileRows)),
          warps * kWarp, op, Start::kEarly};
}

}  // namespace knnmt::cuda
