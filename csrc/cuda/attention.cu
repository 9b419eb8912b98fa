// Attention over lists of cache entries, for any shape and for too few rows to fill the GPU. A warp
// takes one head of one row. Each group of its lanes spans the head's columns and keeps a running
// softmax over its share of the keys, and the groups merge at the end.
#include <cfloat>

#include "cuda/attention.cuh"

namespace knnmt::cuda {
namespace {

// A block has neighbouring rows, since a sentence's hypotheses read much the same keys.
constexpr int kAttentionWarps = 8;
constexpr int kFillingWarps = 16;  // for each multiprocessor

// A group has `Lanes` lanes, and each holds `Parts` vectors of `Size` columns.
template <class Element, int Size, int Lanes, int Parts>
__global__ void __launch_bounds__(kAttentionWarps* kWarp) attend_kernel(AttendOp both) {
  constexpr int kGroups = kWarp / Lanes;
  constexpr int kAhead = Parts == 1 ? 4 : 1;  // keys that a group loads at once
  follow_earlier_kernels();
  const AttentionOp& op = both.attention;
  const int row = blockIdx.x / op.heads * kAttentionWarps + warp();
  if (row >= op.rows.count) return;
  const Head<Element> head{op, int(blockIdx.x % op.heads)};
  const int group = lane() / Lanes, width = head.width();
  const size_t own = head.query(row);
  const Attended keys(op, row);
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
    Element* entry = head.key(op.rows.data[row].entry);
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
      addresses[i] = head.key(entries[i]);
      scores[i] = place(i) < keys.count ? head.bias(place(i) - keys.position) : -kInfinity;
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

  float share = __expf(top - across_warp(top, Largest(), kWarp, Lanes));
  share /= across_warp(share * total, Sum(), kWarp, Lanes);
#pragma unroll
  for (int j = 0; j < Parts * Size; ++j) {
    float& sum = sums[j / Size].values[j % Size];
    sum = across_warp(share * sum, Sum(), kWarp, Lanes);
  }
  if (group == 0)
    for_parts([&](int part, int column) { head.write(both.packed, row, column, sums[part]); });
  if (head.index == 0) put_padding(both.packed, row, lane(), kWarp);
}

// A warp takes all heads of a row in turn, so that they are summed in one order.
template <class Element>
__global__ void average_attention_kernel(AttendOp both) {
  const AttentionOp& op = both.attention;
  const int row = warp_in_grid();
  if (row >= op.rows.count) return;
  float* mean = op.mean_weights + size_t(row) * op.weights_stride;
  const Attended keys(op, row);
  for (int index = 0; index < op.heads; ++index) {
    const Head<Element> head{op, index};
    const size_t query = head.query(row);
    const auto score = [&](int i) {
      const Element* key = head.key(keys.entries[i]);
      float sum = head.bias(i - keys.position);
      for (int column = 0; column < op.head_width; ++column)
        sum += load<1>(both.queries, query + column).values[0] * widen(key[column]);
      return sum;
    };
    float log_total = -kInfinity;
    for (int i = lane(); i < keys.count; i += kWarp) log_total = log_add(log_total, score(i));
    log_total = across_warp(log_total, [](float a, float b) { return log_add(a, b); });
    for (int i = lane(); i < keys.count; i += kWarp)
      mean[i] = (head.index ? mean[i] : 0) + expf(score(i) - log_total) / op.heads;
  }
}

template <class Element>
Launch<AttendOp> fitting_launch(AttendOp op) {
  constexpr int kSize = 16 / sizeof(Element);
  const AttentionOp& own = op.attention;
  const auto launch = [&](void (*kernel)(AttendOp)) -> Launch<AttendOp> {
    return {kernel, dim3(pieces(own.rows.count, kAttentionWarps) * own.heads),
            kAttentionWarps * kWarp, op, Start::kEarly};
  };
  const bool aligned =
      (own.head_width | own.query_stride | own.cache.stride | own.cache.offset) % kSize == 0;
  if (!aligned || own.head_width > kWarp * kSize)
    return launch(attend_kernel<Element, 1, kWarp, kMaxHeadWidth / kWarp>);
  // Taller tiles share more, as long as there are enough of them.
  op.tile_rows =
      min(own.rows.count * own.heads / (kFillingWarps * multiprocessors()), kMostTiledRows);
  if (op.queries.precision == Precision::kBFloat16 && own.head_width <= kMaxTiledWidth &&
      op.tile_rows > 1)
    return attend_in_tiles(op);
  if (own.head_width > 8 * kSize) return launch(attend_kernel<Element, kSize, kWarp, 1>);
  return launch(attend_kernel<Element, kSize, 8, 1>);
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
