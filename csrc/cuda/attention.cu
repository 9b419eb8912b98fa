// Attention over lists of cache entries. A warp takes one head of one row, 32 keys at a time: each
// lane scores a key, and then the lanes split the values' columns.
#include "cuda/block.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kAttentionWarps = 4;

// One row's view of the cache. Size is how many elements may be loaded at once.
template <class Element, int Size>
struct Keys {
  __device__ Keys(const AttentionOp& op, int index) : op(op) {
    const Row& row = op.rows.data[index];
    entries = op.span == Span::kSource ? row.source : row.history;
    count = op.span == Span::kSource ? row.source_length : row.position + 1;
    position = row.position;
  }

  // Its value follows, a whole width later.
  __device__ const Element* key(int i, int head) const {
    return static_cast<const Element*>(op.cache.pool) + entries[i] * op.cache.stride +
           op.cache.offset + head * op.head_width;
  }

  __device__ float score(const float* query, int i, int head) const {
    const Element* own = key(i, head);
    float sum = 0;
#pragma unroll 8
    for (int column = 0; column < op.head_width; column += Size) {
      const auto part = load<Size>(own + column);
#pragma unroll
      for (int j = 0; j < Size; ++j) sum += query[column + j] * widen(part.values[j]);
    }
    if (!op.bias) return sum;
    const int offset = min(max(i - position, -op.reach), op.reach);
    return sum + op.bias[head * (2 * op.reach + 1) + op.reach + offset];
  }

  const AttentionOp& op;
  const int32_t* entries;
  int count, position;
};

// A softmax that takes its scores a warp at a time.
struct RunningSoftmax {
  // Returns this lane's weight. Earlier weights must be multiplied by `decay`.
  __device__ float add(float score) {
    const float raised = fmaxf(top, across_warp(score, Largest()));
    const float weight = expf(score - raised);
    decay = expf(top - raised);
    total = total * decay + across_warp(weight, Sum());
    top = raised;
    return weight;
  }

  float top = -kInfinity, total = 0, decay = 0;
};

template <class Element, int Size>
__global__ void attend_kernel(AttendOp both) {
  constexpr int kColumns = Size > 1 ? 2 : 1;  // of the values, for each lane
  struct Shared {
    alignas(16) float query[kMaxHeadWidth];
    float sums[kMaxHeadWidth], weights[kWarp];
    const Element* values[kWarp];
  };
  __shared__ Shared of_warps[kAttentionWarps];
  Shared& shared = of_warps[warp()];

  const AttentionOp op = both.attention;
  const int row = warp_in_grid() / op.heads, head = warp_in_grid() % op.heads;
  if (row >= op.rows.count) return;
  const int width = op.heads * op.head_width, begin = head * op.head_width;
  const Keys<Element, Size> keys(op, row);
  for (int i = lane(); i < op.head_width; i += kWarp) {
    shared.query[i] = op.queries[size_t(row) * op.query_stride + begin + i];
    shared.sums[i] = 0;
  }
  __syncwarp();

  RunningSoftmax softmax;
  for (int first = 0; first < keys.count; first += kWarp) {
    const int own = first + lane(), count = min(kWarp, keys.count - first);
    const bool is_key = own < keys.count;
    shared.weights[lane()] = softmax.add(is_key ? keys.score(shared.query, own, head) : -kInfinity);
    // Spare lanes repeat the last key with no weight, so that the loop below runs in eights.
    shared.values[lane()] = keys.key(min(own, keys.count - 1), head) + width;
    __syncwarp();
    for (int column = lane() * kColumns; column < op.head_width; column += kWarp * kColumns) {
      float sums[kColumns] = {};
      for (int i = 0; i < count; i += 8) {
        Vector<Element, kColumns> parts[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) parts[j] = load<kColumns>(shared.values[i + j] + column);
#pragma unroll
        for (int j = 0; j < 8 * kColumns; ++j) {
          sums[j % kColumns] +=
              shared.weights[i + j / kColumns] * widen(parts[j / kColumns].values[j % kColumns]);
        }
      }
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        shared.sums[column + j] = shared.sums[column + j] * softmax.decay + sums[j];
    }
    __syncwarp();
  }

  for (int i = lane(); i < op.head_width; i += kWarp) {
    const float value = shared.sums[i] / softmax.total;
    op.output[size_t(row) * width + begin + i] = value;
    put(both.packed, row, begin + i, value);
  }
  if (head == 0) put_padding(both.packed, row, lane(), kWarp);
}

// A warp takes all heads of a row in turn, so that they are summed in one order.
template <class Element>
__global__ void average_attention_kernel(AttendOp both) {
  const AttentionOp op = both.attention;
  const int row = warp_in_grid();
  if (row >= op.rows.count) return;
  const Keys<Element, 1> keys(op, row);
  float* mean = op.mean_weights + size_t(row) * op.weights_stride;
  for (int head = 0; head < op.heads; ++head) {
    const float* query = op.queries + size_t(row) * op.query_stride + head * op.head_width;
    RunningSoftmax softmax;
    for (int i = lane(); i < round_up(keys.count, kWarp); i += kWarp)
      softmax.add(i < keys.count ? keys.score(query, i, head) : -kInfinity);
    for (int i = lane(); i < keys.count; i += kWarp) {
      const float weight = expf(keys.score(query, i, head) - softmax.top) / softmax.total;
      mean[i] = (head ? mean[i] : 0) + weight / op.heads;
    }
  }
}

using AttentionKernel = void (*)(AttendOp);

template <class Element>
AttentionKernel widest_kernel(const AttentionOp& op) {
  constexpr int kSize = 16 / sizeof(Element);
  if ((op.head_width | op.cache.stride | op.cache.offset) % kSize) return attend_kernel<Element, 1>;
  return attend_kernel<Element, kSize>;
}

}  // namespace

Launch<AttendOp> attend(const AttendOp& op) {
  const AttentionOp& own = op.attention;
  return {op.packed.precision == Precision::kFloat32 ? widest_kernel<float>(own)
                                                     : widest_kernel<BFloat16>(own),
          dim3(pieces(size_t(own.rows.count) * own.heads, kAttentionWarps)),
          kAttentionWarps * kWarp, op};
}

Launch<AttendOp> average_attention(const AttendOp& op) {
  AttentionKernel kernel = average_attention_kernel<float>;
  if (op.packed.precision == Precision::kBFloat16) kernel = average_attention_kernel<BFloat16>;
  return {kernel, dim3(pieces(op.attention.rows.count, kAttentionWarps)), kAttentionWarps * kWarp,
          op};
}

}  // namespace knnmt::cuda
