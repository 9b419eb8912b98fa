// A linear layer for one sentence's rows in one kernel: norm, product, bias and activation.
// A block takes 16 outputs of 8 rows, which is one tile of the tensor cores, and its warps split
// the depth. The weights are on their way before the kernel that writes the input has ended.
#include "cuda/layer.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kTileOutputs = 16, kTileRows = 8;
constexpr int kRun = 8;             // neighbouring columns that a lane loads
constexpr int kStretch = 4 * kRun;  // those of the four lanes that share a row
constexpr int kStretchesAhead = 4;
constexpr int kMostTileWarps = 16;

using Pairs = Vector<uint32_t, kRun / 2>;  // of bfloat16

// PTX's mma.m16n8k16. Lane 4g + t gives two pairs of columns from weight rows g and g + 8 and from
// input row g, and holds the sums of those weight rows with input rows 2t and 2t + 1. Which columns
// they are does not matter, as long as weights and input agree.
__device__ void multiply_tile(const uint32_t* upper, const uint32_t* lower, const uint32_t* input,
                              float (&sums)[4]) {
#ifdef __CUDACC__
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(input[0]), "r"(input[1]));
#else
  emulator::mma({upper[0], lower[0], upper[1], lower[1], input[0], input[1]}, sums);
#endif
}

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
      const BFloat16* own = op.weights + output * op.depth + column;
      weights[i / 2][i % 2] = *reinterpret_cast<const Pairs*>(own);
    }
  };
  fetch(warp() * kStretch);
  follow_earlier_kernels();

  const int row = threadIdx.x / kTileOutputs, output = threadIdx.x % kTileOutputs;
  const bool writes =
      row < min(kTileRows, op.rows - first_row) && first_output + output < op.outputs;
  const size_t at = size_t(first_row + row) * op.outputs + first_output + output;
  const float old = writes && op.write != Write::kStore ? op.output[at] : 0;
  RowNorm norm{};
  if (op.norm.gain) {
    if (warp() < kTileRows) norm = RowNorm::of<4>(op.norm, input_row(warp()));
    if (warp() < kTileRows && lane() == 0) norms[warp()] = norm;
    __syncthreads();
    norm = norms[group];
  }

  float sums[4] = {};
  for (int first = warp() * kStretch; first < op.depth;) {
    Vector<float, kRun> runs[kStretchesAhead];
    const auto column = [&](int i) { return first + i * stride + place * kRun; };
    const auto inside = [&](int i) { return min(column(i), op.inputs - kRun); };
#pragma unroll
    for (int i = 0; i < kStretchesAhead; ++i) runs[i] = load<kRun>(input_row(group) + inside(i));
    if (op.norm.gain) {
#pragma unroll
      for (int i = 0; i < kStretchesAhead; ++i) runs[i] = norm.apply(op.norm, inside(i), runs[i]);
    }
#pragma unroll
    for (int i = 0; i < kStretchesAhead; ++i) {
      if (first + i * stride >= op.depth) break;
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (column(i) >= op.inputs) runs[i].values[j] = column(i) + j < op.inputs + kBiasTerms;
      }
      const auto input = bit_cast<Pairs>(convert<BFloat16>(runs[i]));
#pragma unroll
      for (int j = 0; j < kRun / 2; j += 2)
        multiply_tile(weights[i][0].values + j, weights[i][1].values + j, input.values + j, sums);
    }
    first += kStretchesAhead * stride;
    if (first < op.depth) fetch(first);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp()][2 * place + i % 2][group + i / 2 * 8] = sums[i];
  __syncthreads();
  if (!writes) return;
  float sum = 0;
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
