// Attention for many rows, on the tensor cores. Neighbouring rows read much the same entries: a
// sentence's hypotheses share its source and their ancestors. So a block lists the distinct entries
// of a tile of rows, and a warp for each head reads them once, masking those that a row lacks.
#include <cfloat>

#include "cuda/attention.cuh"
#include "cuda/tile.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kBlockHeads = 4;
constexpr int kListedPositions = 32;  // of every row, at a time
constexpr int kKeysAtOnce = 16;

struct alignas(8) Listed {
  int32_t entry;
  uint16_t rows;      // a bit for each that reads it
  uint16_t position;  // counted from the first that is listed
};

// The whole block calls it, each lane with row `lane() % 16` of the tile. Returns the list's size,
// after which come 16 entries that no row reads.
__device__ int list_entries(const Attended& own, int start, Listed* list) {
  constexpr int kAtOnce = kWarp / kMostTiledRows;
  constexpr int kRounds = kListedPositions / kBlockHeads / kAtOnce;
  __shared__ int counts[kBlockHeads];
  const int row = lane() % kMostTiledRows, half = lane() / kMostTiledRows;
  Listed found[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const uint16_t position = (warp() * kRounds + i) * kAtOnce + half;
    found[i] = {start + position < own.count ? own.entries[start + position] : -1, 0, position};
  }
  unsigned listers[kRounds];  // the first row to read an entry lists it
  int count = 0;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    found[i].rows = __match_any_sync(kWholeWarp, found[i].entry) >> half * kMostTiledRows;
    const bool lists = found[i].entry >= 0 && !(found[i].rows & ((1 << row) - 1));
    count += __popc(listers[i] = __ballot_sync(kWholeWarp, lists));
  }
  if (lane() == 0) counts[warp()] = count;
  __syncthreads();  // also, every warp has done with the last list

  int place = 0, size = 0;
#pragma unroll
  for (int i = 0; i < kBlockHeads; ++i) {
    if (i == warp()) place = size;
    size += counts[i];
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (listers[i] >> lane() & 1)
      list[place + __popc(listers[i] & ((1u << lane()) - 1))] = found[i];
    place += __popc(listers[i]);
  }
  if (threadIdx.x < kKeysAtOnce) list[size + threadIdx.x] = {own.entries[0], 0, 0};
  __syncthreads();
  return size;
}

__device__ const BFloat16* narrowed(const Activations& values) {
  return static_cast<const BFloat16*>(values.data);
}

__device__ void cache_fresh(const AttendOp& both, const Head<BFloat16>& head, int first, int rows) {
  constexpr int kLanes = kMaxTiledWidth / kRun;  // for a key, and as many for its value
  constexpr int kAtOnce = kWarp / (2 * kLanes), kRounds = kMostTiledRows / kAtOnce;
  const int column = lane() % kLanes * kRun, at = lane() / kLanes % 2 * head.width() + column;
  if (column >= head.op.head_width) return;
  const auto row = [&](int round) { return round * kAtOnce + lane() / (2 * kLanes); };
  Vector<BFloat16, kRun> runs[kRounds];
  int32_t entries[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int own = first + min(row(i), rows - 1);
    runs[i] = load<kRun>(narrowed(both.fresh) + head.query(own) + at);
    entries[i] = head.op.rows.data[own].entry;
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (row(i) < rows) store(head.key(entries[i], at), runs[i]);
  }
}

// A running softmax for one head. Lane 4g + t has rows g and g + 8, laid out as in `multiply_tile`.
template <bool Biased>
struct Tile {
  // A row beyond the tile's repeats its last, and no mask admits it.
  __device__ Tile(const AttendOp& both, const Head<BFloat16>& head, int first, int rows)
      : head(head) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + min(g + 8 * half, rows - 1);
      positions[half] = head.op.rows.data[row].position;
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        if (const int column = (4 * run + t) * kRun; column < head.op.head_width)
          queries[half][run] = load_run(narrowed(both.queries) + head.query(row) + column);
      }
    }
  }

  __device__ void prefetch(const Listed* list) const {
    prefetch_line(head.key(list[lane() / 2].entry, lane() % 2 * head.width()));
  }

  // Takes in 16 entries, whose positions are counted from `start`.
  __device__ void add(const Listed* list, int start) {
    // Spare lanes repeat the last columns, which their query's zeros cancel.
    const auto column = [&](int run) { return min(run * kRun, head.op.head_width - kRun); };
    Pairs keys[2][2], values[4];
    Listed scored[4];  // the entries whose scores this lane gets
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      keys[i / 2][i % 2] = load_run(head.key(list[g + i / 2 * 8].entry, column(i % 2 * 4 + t)));
      scored[i] = list[i / 2 * 8 + 2 * t + i % 2];
      values[i] = load_run(head.key(scored[i].entry, head.width() + column(g)));
    }
    __syncwarp();  // or the compiler loads the values only once the keys have come
    float dots[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      multiply_runs(queries[0][i % 2], queries[1][i % 2], keys[i / 2][i % 2], dots[i / 2]);

    Vector<uint32_t, 2> weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<float, 4> scores;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float bias = Biased ? head.bias(start + scored[i].position - positions[half]) : 0;
        const bool reads = scored[i].rows >> (g + 8 * half) & 1;
        scores.values[i] = reads ? dots[i / 2][2 * half + i % 2] + bias : -kInfinity;
      }
      weights[half] = to_pairs(weigh(half, scores));
    }

    // The second product runs over entries, so a word must hold one column of two of them.
#pragma unroll
    for (int column = 0; column < kRun; ++column) {
      const auto pair = [&](int i) {
        const uint32_t low = values[i].values[column / 2], high = values[i + 1].values[column / 2];
        return column % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
      };
      const uint32_t pairs[] = {pair(0), pair(2)};
      multiply_tile(weights[0].values, weights[1].values, pairs, sums[column]);
    }
  }

  // Raises a row's top to these scores', and returns their weights under it.
  __device__ Vector<float, 4> weigh(int half, Vector<float, 4> scores) {
    float top = tops[half];
#pragma unroll
    for (const float score : scores.values) top = fmaxf(top, score);
    top = across_warp(top, Largest(), 4);
    const float decay = __expf(tops[half] - top);
    tops[half] = top;
    totals[half] *= decay;
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) sums[i / 2][2 * half + i % 2] *= decay;
#pragma unroll
    for (float& score : scores.values) totals[half] += score = __expf(score - top);
    return scores;
  }

  __device__ void write(const PackedRows& packed, int first, int rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = 1 / across_warp(totals[half], Sum(), 4);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        Vector<float, kRun> mean;
#pragma unroll
        for (int i = 0; i < kRun; ++i) mean.values[i] = share * sums[i][2 * half + run];
        const int row = g + 8 * half, column = (2 * t + run) * kRun;
        if (row < rows && column < head.op.head_width)
          head.write(packed, first + row, column, mean);
      }
    }
  }

  const Head<BFloat16> head;
  const int g = lane() / 4, t = lane() % 4;
  int positions[2];
  Pairs queries[2][2] = {};
  float tops[2] = {-FLT_MAX, -FLT_MAX};  // finite, for a row that has had no entry yet
  float totals[2] = {}, sums[kRun][4] = {};
};

template <bool Biased>
__global__ void __launch_bounds__(kBlockHeads* kWarp, 4) tiled_attention_kernel(AttendOp both) {
  __shared__ Listed list[kMostTiledRows * kListedPositions + kKeysAtOnce];
  follow_earlier_kernels();
  const AttentionOp& op = both.attention;
  const int per_tile = (op.heads + kBlockHeads - 1) / kBlockHeads;
  const int first = blockIdx.x / per_tile * both.tile_rows;
  const int rows = min(both.tile_rows, op.rows.count - first);
  const int index = blockIdx.x % per_tile * kBlockHeads + warp();
  const bool spare = index >= op.heads;  // it only helps to list
  const Head<BFloat16> head{op, spare ? 0 : index};

  Attended own(op, first + min(lane() % kMostTiledRows, rows - 1));
  if (lane() % kMostTiledRows >= rows) own.count = 0;
  Tile<Biased> tile(both, head, first, rows);
  if (both.fresh.data && !spare) cache_fresh(both, head, first, rows);
  for (int start = 0; __ballot_sync(kWholeWarp, start < own.count); start += kListedPositions) {
    const int size = list_entries(own, start, list);
    for (int i = 0; i < size && !spare; i += kKeysAtOnce) {
      if (i + kKeysAtOnce < size) tile.prefetch(list + i + kKeysAtOnce);
      tile.add(list + i, start);
    }
  }
  if (!spare) tile.write(both.packed, first, rows);
  for (int row = 0; index == 0 && row < rows; ++row)
    put_padding(both.packed, first + row, lane(), kWarp);
}

}  // namespace

Launch<AttendOp> attend_in_tiles(const AttendOp& op) {
  const AttentionOp& own = op.attention;
  return {own.bias ? tiled_attention_kernel<true> : tiled_attention_kernel<false>,
          dim3(pieces(own.rows.count, op.tile_rows) * pieces(own.heads, kBlockHeads)),
          kBlockHeads * kWarp, op, Start::kEarly};
}

}  // namespace knnmt::cuda
