#include "search/workspace.h"

namespace knnmt {

std::vector<std::vector<int32_t>> Workspace::encode(const Jobs& jobs) {
  std::vector<std::vector<int32_t>> owned(jobs.size());
  std::vector<int32_t> all;
  for (size_t i = 0; i < jobs.size(); ++i) {
    owned[i].resize(jobs[i]->request.source.size());
    for (int32_t& entry : owned[i]) all.push_back(entry = source_entries.take());
  }
  const int32_t* listed = entries_.assign(stream, all);
  std::vector<Row> rows;
  for (const auto& job : jobs) {
    const std::vector<int32_t>& source = job->request.source;
    const int32_t first = rows.size(), length = source.size();
    for (int32_t i = 0; i < length; ++i)
      rows.push_back(
          {source[i], i, all[first + i], length, listed + first, nullptr, 1, 0, nullptr});
  }
  decoder->reserve(source_entries.bound(), target_entries.bound());
  decoder->encode({rows_.assign(stream, rows), int(rows.size())});
  return owned;
}

void Workspace::step(Rows rows, const StepOutputs& outputs) {
  decoder->reserve(source_entries.bound(), target_entries.bound());
  decoder->step(rows, outputs);
}

Neighbors Workspace::neighbors(int rows, int stride) {
  const size_t size = size_t(rows) * stride;
  return {distances_.reserve(stream, size), tokens_.reserve(stream, size),
          neighbor_entries_.reserve(stream, size), stride};
}

}  // namespace knnmt
