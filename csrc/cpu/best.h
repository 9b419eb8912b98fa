// The few best of many scores, looking only inside the blocks that can hold one.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "search/beam.h"

namespace knnmt::cpu {

// A short list kept in order, best first.
class BestList {
 public:
  // `places` are in order already.
  BestList(Candidate* places, int size) : places_(places), size_(size) {}

  static BestList empty(Candidate* places, int size) {
    std::fill_n(places, size, Candidate{-kInfinity, -1});
    return {places, size};
  }

  bool accepts(Candidate candidate) const { return outranks(candidate, places_[size_ - 1]); }

  void offer(Candidate candidate) {
    if (!accepts(candidate)) return;
    int place = size_ - 1;
    for (; place > 0 && outranks(candidate, places_[place - 1]); --place)
      places_[place] = places_[place - 1];
    places_[place] = candidate;
  }

  // Offers every score whose index `allowed` admits. `maxima` come from `block_maxima`.
  template <class Allowed>
  void scan(const float* scores, int count, const float* maxima, const Allowed& allowed) {
    const int blocks = (count + kBlock - 1) / kBlock;
    // At least `size_` scores reach this bar, so the rest matter only if some are not allowed.
    const float bar = size_th_largest(maxima, blocks);
    const auto pass = [&](float low, float high) {
      for (int block = 0; block < blocks; ++block) {
        if (maxima[block] < std::max(low, places_[size_ - 1].log_prob)) continue;
        for (int i = block * kBlock; i < std::min(count, (block + 1) * kBlock); ++i) {
          if (scores[i] >= low && scores[i] < high && accepts({scores[i], i}) && allowed(i))
            offer({scores[i], i});
        }
      }
    };
    pass(bar, kInfinity);
    if (places_[size_ - 1].log_prob < bar) pass(-kInfinity, bar);
  }

 private:
  float size_th_largest(const float* values, int count) const {
    if (count < size_) return -kInfinity;
    thread_local std::vector<Candidate> places;
    places.resize(size_);
    BestList largest = empty(places.data(), size_);
    for (int i = 0; i < count; ++i) largest.offer({values[i], i});
    return largest.places_[size_ - 1].log_prob;
  }

  Candidate* places_;
  int size_;
};

}  // namespace knnmt::cpu
