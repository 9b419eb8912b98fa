#include "retrieval/memory.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "backend/portable.h"
#include "cpu/kernels.h"
#include "retrieval/emphasis.h"
#include "retrieval/pager.h"

namespace knnmt {
namespace {

// How far the search goes on past candidates that are removed or excluded.
constexpr int kMostCandidates = 4096;

struct Hit {
  float distance;
  int32_t token;
  int64_t entry;

  bool operator<(const Hit& other) const {
    return std::tie(distance, entry) < std::tie(other.distance, other.entry);
  }
};

class ShardSearch {
 public:
  ShardSearch(const Shard& shard, int64_t first_entry, const Query& query, int width)
      : shard_(shard),
        first_entry_(first_entry),
        query_(query),
        width_(width),
        wanted_(std::max(shard.candidates, query.k + query.k / 4)),
        filters_(!shard.removed_pairs.empty() || !query.excluded_pairs.empty()) {}

  // Adds each row's candidates, with their true distances, to its hits.
  void run(std::vector<std::vector<Hit>>& hits) {
    const size_t count = wanted_;
    std::vector<float> distances(query_.rows * count);
    std::vector<int64_t> ids(query_.rows * count);
    shard_.finder->find(query_.keys, query_.rows, count, distances.data(), ids.data());
    std::optional<Pager::Search> paging;
    if (shard_.pager && paging.emplace(*shard_.pager).should_ask()) ask_for_pages(ids);
    for (int row = 0; row < query_.rows; ++row) {
      const float* key = query_.keys + size_t(row) * width_;
      bool enough = gather(&distances[row * count], &ids[row * count], count);
      for (int more = 4 * count; !enough && more <= 4 * kMostCandidates; more *= 4) {
        std::vector<float> more_distances(more);
        std::vector<int64_t> more_ids(more);
        shard_.finder->find(key, 1, more, more_distances.data(), more_ids.data());
        enough = gather(more_distances.data(), more_ids.data(), more);
      }
      const size_t before = hits[row].size();
      rerank(key, hits[row]);
      if (!shard_.replaced_tokens.empty()) emphasize(hits[row], before);
    }
  }

 private:
  struct Place {
    const Segment* segment;
    int64_t index, id;
    float estimate;
  };

  bool is_hidden(int32_t pair) const {
    return std::ranges::binary_search(shard_.removed_pairs, pair) ||
           std::ranges::binary_search(query_.excluded_pairs, pair);
  }

  // The segment is null for an id that is missing or out of range.
  Place locate(int64_t id, float estimate) const {
    int64_t index = id;
    for (const Segment& segment : shard_.segments) {
      if (index >= 0 && index < segment.size) return {&segment, index, id, estimate};
      index -= segment.size;
    }
    return {};
  }

  void ask_for_pages(const std::vector<int64_t>& ids) const {
    for (const int64_t id : ids) {
      const Place place = locate(id, 0);
      if (!place.segment) continue;
      const Segment& segment = *place.segment;
      Pager::ask_for(segment.int8_keys, place.index, width_);
      Pager::ask_for(segment.float_keys, place.index, width_);
      Pager::ask_for(segment.scales, place.index);
      Pager::ask_for(segment.values, place.index);
      if (filters_) Pager::ask_for(segment.pairs, place.index);
    }
  }

  // Keeps the usable candidates. False if too few are, and the finder may have more.
  bool gather(const float* distances, const int64_t* ids, int count) {
    places_.clear();
    for (int i = 0; i < count && int(places_.size()) < wanted_; ++i) {
      if (ids[i] < 0) return true;
      const Place place = locate(ids[i], distances[i]);
      if (place.segment && !(filters_ && is_hidden(place.segment->pairs[place.index])))
        places_.push_back(place);
    }
    return int(places_.size()) >= query_.k;
  }

  void prefetch(const Place& place) const {
    const Segment& segment = *place.segment;
    __builtin_prefetch(segment.values + place.index);
    if (!segment.int8_keys) return;
    __builtin_prefetch(segment.scales + place.index);
    for (int i = 0; i < width_; i += 64)
      __builtin_prefetch(segment.int8_keys + place.index * width_ + i);
  }

  void rerank(const float* key, std::vector<Hit>& hits) const {
    constexpr size_t kAhead = 6;
    const cpu::Kernels& simd = cpu::kernels();
    for (size_t i = 0; i < std::min(kAhead, places_.size()); ++i) prefetch(places_[i]);
    for (size_t i = 0; i < places_.size(); ++i) {
      if (i + kAhead < places_.size()) prefetch(places_[i + kAhead]);
      const auto& [segment, index, id, estimate] = places_[i];
      float distance = std::max(estimate, 0.f);
      if (segment->int8_keys) {
        distance = simd.distance_int8(key, segment->int8_keys + index * width_,
                                      segment->scales[index], width_);
      } else if (segment->float_keys) {
        distance = simd.distance_float(key, segment->float_keys + index * width_, width_);
      }
      if (distance < kInfinity && segment->values[index] >= 0)
        hits.push_back({distance, segment->values[index], first_entry_ + id});
    }
  }

  // Applies Shard::replaced_tokens to the hits from `first` on.
  void emphasize(std::vector<Hit>& hits, size_t first) const {
    const auto own = hits.begin() + first;
    const int32_t usual = first ? std::min_element(hits.begin(), own)->token : -1;
    Hit best{shard_.reach, -1, -1};
    for (const Hit& hit : std::span(own, hits.end())) {
      const int32_t replaced = shard_.replaced_tokens[hit.entry - first_entry_];
      if (correction_applies(usual, replaced, hit.token)) best = std::min(best, hit);
    }
    best.distance *= kCorrectionDistanceShare;
    if (best.entry < 0) {
      hits.resize(first);
    } else {
      hits.assign(query_.k, best);
    }
  }

  const Shard& shard_;
  const int64_t first_entry_;
  const Query& query_;
  const int width_, wanted_;
  const bool filters_;
  std::vector<Place> places_;
};

void ask_remote(const Shard& shard, int64_t first_entry, const Query& query,
                std::vector<std::vector<Hit>>& hits) {
  const size_t size = size_t(query.rows) * query.k;
  std::vector<float> distances(size);
  std::vector<int32_t> tokens(size);
  std::vector<int64_t> entries(size);
  shard.remote(query, {distances.data(), tokens.data(), entries.data(), query.k});
  for (size_t i = 0; i < size; ++i) {
    if (entries[i] >= 0)
      hits[i / query.k].push_back({distances[i], tokens[i], first_entry + entries[i]});
  }
}

}  // namespace

bool HostMemory::is_remote() const {
  return std::ranges::any_of(shards_, [](const Shard& shard) { return bool(shard.remote); });
}

void HostMemory::search(const Query& query, const Neighbors& found) const {
  thread_local std::vector<std::vector<Hit>> hits;
  hits.resize(std::max<size_t>(hits.size(), query.rows));
  for (auto& row : hits) row.clear();
  int64_t first_entry = 0;
  for (const Shard& shard : shards_) {
    if (shard.remote) {
      ask_remote(shard, first_entry, query, hits);
    } else {
      ShardSearch(shard, first_entry, query, width_).run(hits);
    }
    first_entry += shard.remote_size;
    for (const Segment& segment : shard.segments) first_entry += segment.size;
  }
  for (int row = 0; row < query.rows; ++row) {
    std::vector<Hit>& own = hits[row];
    std::sort(own.begin(), own.end());
    own.resize(query.k, {kInfinity, -1, -1});
    const Neighbors out = found.from_row(row);
    for (int i = 0; i < query.k; ++i) {
      out.distances[i] = own[i].distance;
      out.tokens[i] = own[i].token;
      out.entries[i] = own[i].entry;
    }
  }
}

}  // namespace knnmt
