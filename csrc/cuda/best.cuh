// A block's passes over one long row of scores: its largest, its log-sum-exp, and its few best.
#pragma once

#include "cuda/block.cuh"

namespace knnmt::cuda {

__device__ inline Candidate no_candidate() { return {-kInfinity, -1}; }

// A row cut into one slice for each thread: every blockDim.x-th aligned vector, and perhaps one of
// the scores before the first vector and one of those after the last.
template <class Element>
struct Scores {
  static constexpr int kSize = 16 / sizeof(Element);

  __device__ Scores(const Element* data, int size) : data(data), size(size) {
    head = min(int(-uintptr_t(data) % 16 / sizeof(Element)), size);
    vectors = (size - head) / kSize;
  }

  __device__ int tail() const { return head + vectors * kSize; }

  // Calls visit(index of the first, Vector) over a slice, in order unless `Backward`. Threads
  // `thread` of `threads` share the work.
  template <bool Backward = false, class Visit>
  __device__ void for_slice(int slice, const Visit& visit, int thread = 0, int threads = 1) const {
    constexpr int kAhead = 16 / kSize;  // loads under way at once
    if (thread == 0 && slice < head) visit(slice, load<1>(data + slice));
    const int stride = threads * blockDim.x;
    const auto place = [&](int i) { return head + (Backward ? vectors - 1 - i : i) * kSize; };
    for (int first = slice + thread * blockDim.x; first < vectors; first += kAhead * stride) {
      Vector<Element, kSize> parts[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int own = first + i * stride;
        parts[i] = load<kSize>(data + place(own < vectors ? own : first));
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * stride < vectors) visit(place(first + i * stride), parts[i]);
      }
    }
    if (thread == 0 && tail() + slice < size) visit(tail() + slice, load<1>(data + tail() + slice));
  }

  const Element* data;
  int size, head, vectors;
};

// A slice's best and second best scores, and if `Sums` the sum of exp((score - best) * scale).
template <bool Sums>
struct SliceSummary {
  template <class Element, int Size>
  __device__ void add(int first, const Vector<Element, Size>& part, float scale) {
    float top = -kInfinity;
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      second = fmaxf(second, fminf(top, widen(part.values[i])));
      top = fmaxf(top, widen(part.values[i]));
    }
    second = fmaxf(second, fminf(top, best.log_prob));
    if (top > best.log_prob) {
      if (Sums) sum *= __expf((best.log_prob - top) * scale);
#pragma unroll
      for (int i = Size - 1; i >= 0; --i) {
        if (widen(part.values[i]) == top) best = {top, first + i};
      }
    }
    if (Sums && top > -kInfinity) {
#pragma unroll
      for (int i = 0; i < Size; ++i) sum += __expf((widen(part.values[i]) - best.log_prob) * scale);
    }
  }

  Candidate best = no_candidate();
  float second = -kInfinity, sum = 0;
};

template <bool Sums, class Element>
__device__ inline SliceSummary<Sums> summarize(const Scores<Element>& scores, float scale = 1) {
  SliceSummary<Sums> own;
  scores.for_slice(threadIdx.x, [&](int first, auto part) { own.add(first, part, scale); });
  return own;
}

// Lists a row's best `count` scores that are `allowed`, best first, through put(place, candidate);
// places that are left get `no_candidate`. One whole warp calls it. `heads` starts as each slice's
// best, and `seconds` holds its second best score. A slice that has won is known by a bound alone,
// and is read again only if that bound would win.
template <class Allowed, class Put>
__device__ inline void list_best(const Scores<float>& scores, Candidate* heads,
                                 const float* seconds, int count, const Allowed& allowed,
                                 const Put& put) {
  int listed = 0;
  Candidate previous = no_candidate();
  while (listed < count) {
    Candidate own = no_candidate();
    int slice = 0;
#pragma unroll 8
    for (unsigned i = lane(); i < blockDim.x; i += kWarp) {
      if (outranks(heads[i], own)) own = heads[i], slice = i;
    }
    const Candidate winner = across_warp(own, Largest());
    if (!(winner.log_prob > -kInfinity)) break;
    const bool owns = own.token == winner.token;  // no other lane reads that slice's head
    if (winner.token >= 0) {
      // A negative token marks a bound and names its slice. It wins a tie, as it must.
      if (owns) heads[slice] = {fminf(seconds[slice], winner.log_prob), -2 - slice};
      previous = winner;
      if (!allowed(winner.token)) continue;
      if (lane() == 0) put(listed, winner);
      ++listed;
      continue;
    }
    Candidate next = no_candidate();
    const auto consider = [&](int first, auto part) {
#pragma unroll
      for (int i = 0; i < int(sizeof part / sizeof(float)); ++i) {
        const Candidate candidate{part.values[i], first + i};
        if (outranks(previous, candidate) && outranks(candidate, next)) next = candidate;
      }
    };
    scores.for_slice(-2 - winner.token, consider, lane(), kWarp);
    next = across_warp(next, Largest());
    if (owns) heads[slice] = next;
  }
  for (int i = listed + lane(); i < count; i += kWarp) put(i, no_candidate());
}

}  // namespace knnmt::cuda
