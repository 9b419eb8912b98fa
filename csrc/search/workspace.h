// What searches and forced passes on one stream share: the decoder, its caches and its outputs.
#pragma once

#include "model/model.h"
#include "search/job.h"

namespace knnmt {

// Hands out the entries of a cache pool, the most recently freed first to keep the pool small.
class EntryAllocator {
 public:
  int32_t take() {
    if (free_.empty()) return bound_++;
    const int32_t entry = free_.back();
    free_.pop_back();
    return entry;
  }

  void give_back(const std::vector<int32_t>& entries) {
    free_.insert(free_.end(), entries.rbegin(), entries.rend());
  }

  int bound() const { return bound_; }

 private:
  std::vector<int32_t> free_;
  int32_t bound_ = 0;
};

class Workspace {
 public:
  Workspace(const Model& model, Stream& stream)
      : stream(stream), shape(model.shape()), decoder(model.open(stream)) {}

  // Encodes each job's source and returns the entries that hold it.
  std::vector<std::vector<int32_t>> encode(const Jobs& jobs);
  void step(Rows rows, const StepOutputs& outputs);

  float* keys(int rows) { return keys_.reserve(stream, size_t(rows) * shape.key_width); }
  float* logits(int rows) { return logits_.reserve(stream, size_t(rows) * shape.vocabulary); }
  Neighbors neighbors(int rows, int stride);

  Stream& stream;
  const ModelShape shape;
  const std::unique_ptr<Decoder> decoder;
  EntryAllocator source_entries, target_entries;

 private:
  Scratch<Row> rows_;
  Scratch<int32_t> entries_, tokens_;
  Scratch<float> keys_, logits_, distances_;
  Scratch<int64_t> neighbor_entries_;
};

}  // namespace knnmt
