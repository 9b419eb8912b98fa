// From proposed entries to neighbours: hiding removed pairs, true distances, and the k nearest.
#include "cuda/best.cuh"
#include "retrieval/emphasis.h"

namespace knnmt::cuda {
namespace {

constexpr int kProposeThreads = 256;
constexpr int kNeighborThreads = 128;
constexpr int kMeasuringLanes = 8;  // for each candidate

struct Place {
  const Segment* segment;  // null for an id that the shard does not have
  int64_t index;
};

__device__ Place locate(const Entries& entries, int64_t id) {
  for (int i = 0; id >= 0 && i < entries.segment_count; id -= entries.segments[i++].size) {
    if (id < entries.segments[i].size) return {entries.segments + i, id};
  }
  return {nullptr, 0};
}

__device__ bool contains(SortedPairs pairs, int32_t pair) {
  int low = 0;
  for (int high = pairs.count; low < high;) {
    const int middle = low + (high - low) / 2;
    pairs.data[middle] < pair ? low = middle + 1 : high = middle;
  }
  return low < pairs.count && pairs.data[low] == pair;
}

__device__ bool is_usable(const Entries& entries, Place place) {
  if (!place.segment) return false;
  if (!entries.hides()) return true;
  const int32_t pair = place.segment->pairs[place.index];
  return !contains(entries.removed, pair) && !contains(entries.excluded, pair);
}

__global__ void __launch_bounds__(kProposeThreads) propose_kernel(ProposeOp op) {
  __shared__ Candidate heads[kProposeThreads];
  __shared__ float seconds[kProposeThreads];
  follow_earlier_kernels();
  const size_t row = blockIdx.x;
  const Scores<float> scores(op.scores + row * op.size, op.size);
  const auto own = summarize<false>(scores);
  heads[threadIdx.x] = own.best;
  seconds[threadIdx.x] = own.second;
  __syncthreads();
  if (warp() != 0) return;
  list_best(
      scores, heads, seconds, op.count,
      [&](int id) { return !op.entries.hides() || is_usable(op.entries, locate(op.entries, id)); },
      [&](int place, Candidate candidate) { op.ids[row * op.count + place] = candidate.token; });
}

template <int Size, class Key>
__device__ float partial_distance(const float* query, const Key* key, float scale, int width) {
  float sum = 0;
#pragma unroll 8
  for (int i = lane() % kMeasuringLanes * Size; i < width; i += kMeasuringLanes * Size) {
    const auto own = load<Size>(query + i);
    const auto other = load<Size>(key + i);
#pragma unroll
    for (int j = 0; j < Size; ++j) {
      const float gap = own.values[j] - scale * other.values[j];
      sum += gap * gap;
    }
  }
  return sum;
}

template <class Key>
__device__ float own_distance(const float* query, const Key* key, float scale, int width) {
  constexpr int kSize = sizeof(Key) == 1 ? 8 : 4;
  return width % kSize ? partial_distance<1>(query, key, scale, width)
                       : partial_distance<kSize>(query, key, scale, width);
}

__global__ void measure_kernel(MeasureOp op) {
  follow_earlier_kernels();
  const size_t own = (size_t(blockIdx.x) * kNeighborThreads + threadIdx.x) / kMeasuringLanes;
  const size_t row = own / op.count, slot = own % op.count;
  const int width = op.entries.width;
  const bool wanted = row < size_t(op.rows), leads = lane() % kMeasuringLanes == 0;
  const int64_t id = wanted ? op.ids[own] : -1;
  const Place place = locate(op.entries, id);
  Hit hit{0, -1, op.entries.first + id};
  if (is_usable(op.entries, place)) {
    const Segment segment = *place.segment;
    const float* query = op.queries + row * width;
    const int64_t first = place.index * width;
    hit.token = segment.values[place.index];
    if (segment.int8_keys) {
      hit.distance =
          own_distance(query, segment.int8_keys + first, segment.scales[place.index], width);
    } else if (segment.float_keys) {
      hit.distance = own_distance(query, segment.float_keys + first, 1, width);
    } else if (leads) {
      hit.distance = fmaxf(op.estimates[own], 0);
    }
  }
  hit.distance = across_warp(hit.distance, Sum(), kMeasuringLanes);
  if (!(hit.distance < kInfinity) || hit.token < 0) hit = {kInfinity, -1, -1};
  if (wanted && leads) op.hits[slot * op.rows + row] = hit;
}

__global__ void shortfall_kernel(ShortfallOp op) {
  const MeasureOp& measured = op.measured;
  const size_t row = warp_in_grid(), count = measured.count;
  if (row >= size_t(measured.rows)) return;
  int usable = 0;
  for (size_t slot = lane(); slot < count; slot += kWarp)
    usable += measured.hits[slot * measured.rows + row].token >= 0;
  usable = across_warp(usable, Sum());
  if (lane() == 0) op.is_short[row] = usable < op.k && measured.ids[(row + 1) * count - 1] >= 0;
}

__device__ bool is_nearer(const Hit& a, const Hit& b) {
  return a.distance != b.distance ? a.distance < b.distance : a.entry < b.entry;
}

// A thread for each row.
__global__ void emphasize_kernel(EmphasizeOp op) {
  const size_t row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= size_t(op.rows)) return;
  const auto hit = [&](size_t slot) -> Hit& { return op.hits[slot * op.rows + row]; };
  const Hit none{kInfinity, -1, -1};
  Hit usual = none, best{op.reach, -1, -1};
  for (int i = 0; i < op.earlier; ++i) {
    if (is_nearer(hit(i), usual)) usual = hit(i);
  }
  for (int i = op.earlier; i < op.earlier + op.own; ++i) {
    const Hit own = hit(i);
    if (is_nearer(own, best) &&
        correction_applies(usual.token, op.replaced_tokens[own.entry - op.first], own.token))
      best = own;
  }
  best.distance *= kCorrectionDistanceShare;
  for (int i = 0; best.entry >= 0 && i < op.earlier; ++i) hit(i) = none;
  for (int i = 0; i < op.k; ++i) hit(op.earlier + i) = best.entry >= 0 ? best : none;
}

// A hit's place is the number of hits that come before it.
__global__ void keep_nearest_kernel(KeepNearestOp op) {
  follow_earlier_kernels();
  const size_t row = blockIdx.x, first = row * op.found.stride;
  const auto write = [&](int place, const Hit& hit) {
    op.found.distances[first + place] = hit.distance;
    op.found.tokens[first + place] = hit.token;
    op.found.entries[first + place] = hit.entry;
  };
  for (int i = op.count + threadIdx.x; i < op.k; i += blockDim.x) write(i, {kInfinity, -1, -1});
  for (int i = threadIdx.x; i < op.count; i += blockDim.x) {
    const Hit own = op.hits[size_t(i) * op.rows + row];
    int place = 0;
#pragma unroll 8
    for (int j = 0; j < op.count; ++j) {
      const Hit other = op.hits[size_t(j) * op.rows + row];
      place += j < i ? !is_nearer(own, other) : is_nearer(other, own);
    }
    if (place < op.k) write(place, own);
  }
}

__global__ void read_keys_kernel(ReadKeysOp op) {
  const Place place = locate(op.entries, op.first + blockIdx.x);
  const Segment segment = *place.segment;
  const int64_t width = op.entries.width, first = place.index * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    op.keys[blockIdx.x * width + i] =
        segment.int8_keys ? segment.int8_keys[first + i] * segment.scales[place.index]
                          : segment.float_keys[first + i];
  }
}

}  // namespace

Launch<ProposeOp> propose(const ProposeOp& op) {
  return {propose_kernel, dim3(op.rows), kProposeThreads, op, Start::kEarly};
}

Launch<MeasureOp> measure(const MeasureOp& op) {
  return {measure_kernel,
          dim3(pieces(size_t(op.rows) * op.count, kNeighborThreads / kMeasuringLanes)),
          kNeighborThreads, op, Start::kEarly};
}

Launch<ShortfallOp> find_shortfall(const ShortfallOp& op) {
  return {shortfall_kernel, dim3(pieces(op.measured.rows, kNeighborThreads / kWarp)),
          kNeighborThreads, op};
}

Launch<EmphasizeOp> emphasize(const EmphasizeOp& op) {
  return {emphasize_kernel, dim3(pieces(op.rows, kWarp)), kWarp, op};
}

Launch<KeepNearestOp> keep_nearest(const KeepNearestOp& op) {
  return {keep_nearest_kernel, dim3(op.rows), kNeighborThreads, op, Start::kEarly};
}

Launch<ReadKeysOp> read_keys(const ReadKeysOp& op) {
  return {read_keys_kernel, dim3(op.count), kNeighborThreads, op};
}

}  // namespace knnmt::cuda
