// Attention over lists of cache entries. A warp takes one row, and each group of its lanes spans a
// head's columns and keeps a running softmax. The groups take a head each, which costs least, or,
// where that would leave the GPU idle, they share out one head's keys and merge at the end.
#include <cfloat>

#include "cuda/block.cuh"

namespace knnmt::cuda {
namespace {

// A block has neighbouring rows, since a sentence's hypotheses read much the same keys.
constexpr int kAttentionWarps = 8;
constexpr int kFillingHeads = 4096;  // over all rows

// One head of one row, and its view of the cache.
template <class Element>
struct Keys {
  __device__ Keys(const AttentionOp& op, int index, int head) : op(op), head(head) {
    const Row& row = op.rows.data[index];
    entries = op.span == Span::kSource ? row.source : row.history;
    count = op.span == Span::kSource ? row.source_length : row.position + 1;
    position = row.position;
  }

  // Its value follows, a whole width later.
  __device__ Element* of_entry(int32_t entry) const {
    return static_cast<Element*>(op.cache.pool) + entry * op.cache.stride + op.cache.offset +
           head * op.head_width;
  }

  __device__ float bias(int i) const {
    if (!op.bias) return 0;
    const int offset = min(max(i - position, -op.reach), op.reach);
    return op.bias[head * (2 * op.reach + 1) + op.reach + offset];
  }

  const AttentionOp& op;
  const int32_t* entries;
  int head, count, position;
};

// A group has `Lanes` lanes, and each holds `Parts` vectors of `Size` columns. A warp takes `Heads`
// heads.
template <class Element, int Size, int Lanes, int Parts, int Heads = 1>
__global__ void __launch_bounds__(kAttentionWarps* kWarp) attend_kernel(AttendOp both) {
  constexpr int kSpan = Lanes * Heads, kGroups = kWarp / kSpan;  // groups for each head
  constexpr int kAhead = Parts == 1 ? 4 : 1;                     // keys that a group loads at once
  follow_earlier_kernels();
  const AttentionOp& op = both.attention;
  const int per_row = op.heads / Heads, piece = blockIdx.x % per_row;
  const int row = blockIdx.x / per_row * kAttentionWarps + warp(),
            head = piece * Heads + lane() % kSpan / Lanes;
  if (row >= op.rows.count) return;
  const int group = lane() / kSpan, width = op.heads * op.head_width, begin = head * op.head_width;
  const size_t own = size_t(row) * op.query_stride + begin;
  const Keys<Element> keys(op, row, head);
  const auto column = [&](int part) { return (part * Lanes + lane() % Lanes) * Size; };
  const auto for_parts = [&](auto visit) {
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      if (column(part) < op.head_width) visit(part, column(part));
    }
  };

  int32_t entries[kAhead];  // read a round early
  const auto read_entries = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      entries[i] = keys.entries[min(first + i * kGroups + group, keys.count - 1)];
  };
  read_entries(0);
  Vector<float, Size> query[Parts] = {}, sums[Parts] = {};
  for_parts([&](int part, int column) { query[part] = load<Size>(both.queries, own + column); });
  if (both.fresh.data) {
    Element* entry = keys.of_entry(op.rows.data[row].entry);
    for (int half = group * width; half < 2 * width; half += kGroups * width) {
      for_parts([&](int, int column) {
        store(entry + half + column, convert<Element>(load<Size>(both.fresh, own + half + column)));
      });
    }
    __syncwarp();
  }

  float top = -FLT_MAX, total = 0;  // finite, for a group that gets no key
  for (int first = 0; first < keys.count; first += kAhead * kGroups) {
    const auto place = [&](int i) { return first + i * kGroups + group; };
    const Element* addresses[kAhead];
    float scores[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      addresses[i] = keys.of_entry(entries[i]);
      scores[i] = place(i) < keys.count ? keys.bias(place(i)) : -kInfinity;
    }
    Vector<Element, Size> key[kAhead][Parts], value[kAhead][Parts];
#pragma unroll
    for (int j = 0; j < kAhead * Parts; ++j) {
      // Spare lanes repeat the last columns, which their query's zeros cancel.
      const Element* address = addresses[j / Parts] + min(column(j % Parts), op.head_width - Size);
      key[j / Parts][j % Parts] = load<Size>(address);
      value[j / Parts][j % Parts] = load<Size>(address + width);
    }

    read_entries(first + kAhead * kGroups);

    float raised = top;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      float dot = 0;
#pragma unroll
      for (int j = 0; j < Parts * Size; ++j)
        dot += query[j / Size].values[j % Size] * key[i][j / Size].wide(j % Size);
      scores[i] += across_warp(dot, Sum(), Lanes);
      raised = fmaxf(raised, scores[i]);
    }
    const float decay = __expf(top - raised);
    top = raised;
    total *= decay;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) total += scores[i] = __expf(scores[i] - top);
#pragma unroll
    for (int j = 0; j < Parts * Size; ++j) {
      float& sum = sums[j / Size].values[j % Size];
      sum *= decay;
#pragma unroll
      for (int i = 0; i < kAhead; ++i) sum += scores[i] * value[i][j / Size].wide(j % Size);
    }
  }

  float share = __expf(top - across_warp(top, Largest(), kWarp, kSpan));
  share /= across_warp(share * total, Sum(), kWarp, kSpan);
#pragma unroll
  for (int j = 0; j < Parts * Size; ++j) {
    float& sum = sums[j / Size].values[j % Size];
    sum = across_warp(share * sum, Sum(), kWarp, kSpan);
  }
  if (group == 0) {
    for_parts([&](int part, int column) {
      if (!both.packed.data) store(op.output + size_t(row) * width + begin + column, sums[part]);
      put(both.packed, row, begin + column, sums[part]);
    });
  }
  if (piece == 0) put_padding(both.packed, row, lane(), kWarp);
}

// A warp takes all heads of a row in turn, so that they are summed in one order.
template <class Element>
__global__ void average_attention_kernel(AttendOp both) {
  const AttentionOp& op = both.attention;
  const int row = warp_in_grid();
  if (row >= op.rows.count) return;
  float* mean = op.mean_weights + size_t(row) * op.weights_stride;
  for (int head = 0; head < op.heads; ++head) {
    const Keys<Element> keys(op, row, head);
    const size_t query = size_t(row) * op.query_stride + head * op.head_width;
    const auto score = [&](int i) {
      const Element* key = keys.of_entry(keys.entries[i]);
      float sum = keys.bias(i);
      for (int column = 0; column < op.head_width; ++column)
        sum += load<1>(both.queries, query + column).values[0] * widen(key[column]);
      return sum;
    };
    float log_total = -kInfinity;
    for (int i = lane(); i < keys.count; i += kWarp) log_total = log_add(log_total, score(i));
    log_total = across_warp(log_total, [](float a, float b) { return log_add(a, b); });
    for (int i = lane(); i < keys.count; i += kWarp)
      mean[i] = (head ? mean[i] : 0) + expf(score(i) - log_total) / op.heads;
  }
}

template <class Element>
Launch<AttendOp> fitting_launch(const AttendOp& op) {
  constexpr int kSize = 16 / sizeof(Element);
  const AttentionOp& own = op.attention;
  const auto launch = [&](void (*kernel)(AttendOp), int heads = 1) -> Launch<AttendOp> {
    return {kernel, dim3(pieces(own.rows.count, kAttentionWarps) * (own.heads / heads)),
            kAttentionWarps * kWarp, op, Start::kEarly};
  };
  const bool aligned =
      (own.head_width | own.query_stride | own.cache.stride | own.cache.offset) % kSize == 0;
  if (!aligned || own.head_width > kWarp * kSize)
    return launch(attend_kernel<Element, 1, kWarp, kMaxHeadWidth / kWarp>);
  if (own.head_width > 8 * kSize) return launch(attend_kernel<Element, kSize, kWarp, 1>);
  if (own.heads % 4 || own.rows.count * own.heads < kFillingHeads)
    return launch(attend_kernel<Element, kSize, 8, 1>);
  return launch(attend_kernel<Element, kSize, 8, 1, 4>, 4);
}

}  // namespace

Launch<AttendOp> attend(const AttendOp& op) {
  return op.precision == Precision::kFloat32 ? fitting_launch<float>(op)
                                             : fitting_launch<BFloat16>(op);
}

Launch<AttendOp> average_attention(const AttendOp& op) {
  void (*kernel)(AttendOp) = average_attention_kernel<float>;
  if (op.precision == Precision::kBFloat16) kernel = average_attention_kernel<BFloat16>;
  return {kernel, dim3(pieces(op.attention.rows.count, kAttentionWarps)), kAttentionWarps * kWarp,
          op};
}

}  // namespace knnmt::cuda
