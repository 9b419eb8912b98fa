#include "search/forced.h"

#include <algorithm>

#include "cpu/distribution.h"
#include "retrieval/memory.h"

namespace knnmt {
namespace {

constexpr int kLogitRows = 64;  // bounds the memory for logits

// Appends one position to a trace. The mixing state makes this sequential, so it runs on the host.
void record(Job& job, int position, const float* logits, int vocabulary, MixingState& state) {
  const Request& request = job.request;
  Trace& trace = job.trace;
  const int k = request.rule.k;
  const size_t first = size_t(position) * k;
  const int32_t token = request.target[position];
  const cpu::Distribution row(logits, vocabulary, request.rules.temperature, request.rule,
                              trace.distances.data() + first, trace.tokens.data() + first, state);
  trace.model_log_probs.push_back(row.model_log_prob(token));
  if (!request.mixer) trace.log_probs.push_back(row.log_prob(token));
  if (!k) return;
  trace.knn_weight.push_back(row.mix.weight);
  trace.knn_probs.push_back(row.knn_prob(token));
  trace.features.insert(trace.features.end(), row.features, row.features + kFeatures);
  for (int i = 0; i < k; ++i) {
    trace.neighbor_weights.push_back(i < row.found ? row.votes[i] : 0);
  }
}

// Appends one position's score under the user's own rule, which overwrites `logits`.
void record_mixed(Job& job, int position, float* logits, int vocabulary) {
  const Request& request = job.request;
  Trace& trace = job.trace;
  const Neighbors all{trace.distances.data(), trace.tokens.data(), trace.entries.data(),
                      request.rule.k};
  try {
    (*request.mixer)(1, all.from_row(position), logits);
  } catch (...) {  // only this job fails
    job.error = std::current_exception();
  }
  MixingState unused;
  const cpu::Distribution row(logits, vocabulary, request.rules.temperature, {}, nullptr, nullptr,
                              unused);
  trace.log_probs.push_back(row.model_log_prob(request.target[position]));
}

}  // namespace

void ForcedPass::run(const Jobs& jobs) {
  Stream& stream = work_.stream;
  auto owned = work_.encode(jobs);
  std::vector<int32_t> entries, target_entries;  // each job's source entries, then its target's
  bool wants_scores = false;
  int attention_stride = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Request& request = jobs[i]->request;
    entries.insert(entries.end(), owned[i].begin(), owned[i].end());
    for (size_t j = 0; j < request.target.size(); ++j) {
      target_entries.push_back(work_.target_entries.take());
      entries.push_back(target_entries.back());
    }
    wants_scores |= request.wants_scores;
  }
  if (std::ranges::any_of(jobs, [](const auto& job) { return job->request.wants_attention; })) {
    for (const auto& source : owned)
      attention_stride = std::max<int>(attention_stride, source.size());
  }

  const int32_t* listed = entries_.assign(stream, entries);
  std::vector<Row> host_rows;
  for (const auto& job : jobs) {
    const Request& request = job->request;
    const int32_t source_length = request.source.size(), length = request.target.size();
    for (int32_t i = 0; i < length; ++i) {
      host_rows.push_back({i ? request.target[i - 1] : request.rules.start, i,
                           target_entries[host_rows.size()], source_length, listed,
                           listed + source_length, request.rules.temperature, 0, nullptr});
    }
    listed += source_length + length;
  }
  const Rows rows{rows_.assign(stream, host_rows), int(host_rows.size())};
  const size_t width = work_.shape.key_width;
  float* keys = work_.keys(rows.count);
  float* attention = attention_stride
                         ? attention_.reserve(stream, size_t(rows.count) * attention_stride)
                         : nullptr;
  work_.step(rows, {keys, attention, attention_stride, wants_scores});

  size_t first = 0;
  std::vector<Transfer> wanted_keys;
  for (const auto& job : jobs) {
    const Request& request = job->request;
    const size_t length = request.target.size();
    if (request.wants_keys) {
      job->trace.keys.resize(length * width);
      wanted_keys.push_back(
          {job->trace.keys.data(), keys + first * width, length * width * sizeof(float)});
    }
    if (request.wants_scores && request.memory) retrieve(*job, keys + first * width);
    if (request.wants_attention) {
      const auto padded =
          download(stream, attention + first * attention_stride, length * attention_stride);
      for (auto row = padded.begin(); row != padded.end(); row += attention_stride)
        job->trace.attention.insert(job->trace.attention.end(), row, row + request.source.size());
    }
    first += length;
  }
  stream.download_all(wanted_keys);
  if (wants_scores) score(jobs, rows);

  for (const auto& source : owned) work_.source_entries.give_back(source);
  work_.target_entries.give_back(target_entries);
  for (const auto& job : jobs) job->finish(job->error);
}

void ForcedPass::retrieve(Job& job, const float* keys) {
  const Request& request = job.request;
  const int length = request.target.size(), k = request.rule.k;
  const Neighbors found = work_.neighbors(length, k);
  work_.stream.retrieve(*request.memory, {keys, length, k, request.excluded_pairs}, found);
  job.trace.distances = download(work_.stream, found.distances, size_t(length) * k);
  job.trace.tokens = download(work_.stream, found.tokens, size_t(length) * k);
  job.trace.entries = download(work_.stream, found.entries, size_t(length) * k);
}

void ForcedPass::score(const Jobs& jobs, Rows rows) {
  const size_t vocabulary = work_.shape.vocabulary;
  std::vector<float> logits(std::min(kLogitRows, rows.count) * vocabulary);
  int row = 0;
  for (const auto& job : jobs) {
    MixingState state;
    for (size_t position = 0; position < job->request.target.size(); ++position, ++row) {
      if (row % kLogitRows == 0) {
        const int count = std::min(kLogitRows, rows.count - row);
        float* device = work_.logits(count);
        work_.decoder->logits(rows.slice(row, count), row, device);
        work_.stream.download(logits.data(), device, count * vocabulary * sizeof(float));
      }
      if (!job->request.wants_scores || job->error) continue;
      float* own = &logits[row % kLogitRows * vocabulary];
      record(*job, position, own, vocabulary, state);
      if (job->request.mixer) record_mixed(*job, position, own, vocabulary);
    }
  }
}

}  // namespace knnmt
