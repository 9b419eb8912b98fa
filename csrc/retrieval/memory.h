// One immutable state of one or more stores, searched on the host. It owns none of the arrays.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "retrieval/finder.h"

namespace knnmt {

class Pager;

struct Segment {
  int64_t size;
  // At most one kind of keys. With none, the finder's estimates stand as distances.
  const float* float_keys;  // [size, width]
  const int8_t* int8_keys;
  const float* scales;  // [size], for int8 keys
  const int32_t* values;
  const int32_t* pairs;
};

struct Query {
  const float* keys;  // [rows, width]
  int rows, k;
  std::span<const int32_t> excluded_pairs;  // sorted, in host memory
};

struct Shard {
  std::vector<Segment> segments;  // the finder's ids run through them in order
  std::shared_ptr<Finder> finder;
  std::span<const int32_t> removed_pairs;  // sorted
  int candidates;                          // the fewest to re-rank
  // Only in a shard of corrected terms, which follows the others: the token that each entry
  // replaces. An entry applies if it is within `reach`, and the nearest neighbour so far has that
  // token or the entry's own. The nearest that applies is brought close and takes all k places.
  std::span<const int32_t> replaced_tokens;
  float reach;
  Pager* pager = nullptr;  // if the entries are mapped
  // In place of all the above: searches `remote_size` entries that other processes hold.
  std::function<void(const Query&, const Neighbors&)> remote = nullptr;
  int64_t remote_size = 0;
};

class Memory {
 public:
  explicit Memory(int width) : width_(width) {}
  virtual ~Memory() = default;

  // The k nearest entries by true distance, numbered through all shards. Ties go to the lower.
  // Queries and results are in host memory, wherever the entries are.
  virtual void search(const Query& query, const Neighbors& found) const = 0;

  // Whether a search is a round trip to other processes, so that its rows should stay together.
  virtual bool is_remote() const { return false; }

  int width() const { return width_; }

 protected:
  int width_;
};

class HostMemory : public Memory {
 public:
  HostMemory(std::vector<Shard> shards, int width) : Memory(width), shards_(std::move(shards)) {}

  void search(const Query& query, const Neighbors& found) const override;
  bool is_remote() const override;

 private:
  std::vector<Shard> shards_;
};

}  // namespace knnmt
