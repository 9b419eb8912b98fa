#include "search/batch.h"

#include <algorithm>

#include "retrieval/memory.h"
#include "search/beam_block.h"

namespace knnmt {
namespace {

auto treatment(const Request& request) {
  return std::tuple(request.screen, request.memory, request.rule.k, request.mixer);
}

}  // namespace

int expected_rows(const SearchRules& rules) {
  return rules.prune_margin > 0 ? std::min(rules.beam, 2) : rules.beam;
}

void Batch::admit(const Jobs& jobs) {
  auto entries = work_.encode(jobs);
  std::vector<std::vector<char>> blocks(jobs.size());
  std::vector<Transfer> uploads;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Request& request = jobs[i]->request;
    const std::vector<char>& block = blocks[i] = make_beam_block(request, entries[i]);
    const Buffer beam = work_.stream.allocate(block.size());
    uploads.push_back({beam.get(), block.data(), block.size()});
    const int live = reinterpret_cast<const Beam*>(block.data())->live;
    searches_.push_back({jobs[i], beam, block.size(), live, std::move(entries[i]), {}});
    expected_rows_ += knnmt::expected_rows(request.rules);
    source_tokens_ += request.source.size();
  }
  work_.stream.upload_all(uploads);
  std::ranges::stable_sort(searches_, {},
                           [](const Search& search) { return treatment(search.job->request); });
}

void Batch::step() {
  Stream& stream = work_.stream;
  std::vector<ActiveBeam> active;
  std::vector<int32_t> entries;
  std::vector<Group> groups;
  int k = 0, wanted = 0;
  for (Search& search : searches_) {
    const Request& request = search.job->request;
    const int first = entries.size();
    active.push_back({static_cast<Beam*>(search.beam.get()), first});
    for (int i = 0; i < search.live; ++i) {
      entries.push_back(work_.target_entries.take());
      search.target_entries.push_back(entries.back());
    }
    ++search.steps;
    search.job->decoder_rows += search.live;
    if (groups.empty() || treatment(*groups.back().request) != treatment(request))
      groups.push_back({&request, first, 0});
    groups.back().count += search.live;
    k = std::max(k, request.rule.k);
    wanted = std::max(wanted, candidates_wanted(request.rules));
  }

  const int count = entries.size();
  const Transfer lists[] = {active_.transfer_from(stream, active),
                            entries_.transfer_from(stream, entries)};
  stream.upload_all(lists);
  const ActiveBeams beams{active_.get(), int(active.size())};
  const Rows rows{rows_.reserve(stream, count), count, true};
  float* keys = k ? work_.keys(count) : nullptr;
  const Neighbors neighbors = work_.neighbors(count, k);
  Candidate* candidates = candidates_.reserve(stream, size_t(count) * wanted);

  stream.list_rows(beams, entries_.get(), rows_.get());
  work_.step(rows, {.keys = keys});
  for (const auto& [request, first, size] : groups) {
    if (!request->memory) continue;
    const Query query{keys + size_t(first) * work_.shape.key_width, size, request->rule.k, {}};
    stream.retrieve(*request->memory, query, neighbors.from_row(first));
  }
  select(groups, {rows, nullptr, work_.shape.vocabulary, neighbors, candidates, wanted});
  stream.advance(beams, candidates, wanted, live_.reserve(stream, beams.count));
  retire();
}

void Batch::select(const std::vector<Group>& groups, SelectOp op) {
  const float* states = work_.decoder->final_states();
  int unscreened = op.rows.count;  // they come first
  for (const auto& [request, first, count] : groups) {
    if (!request->screen || !states) continue;
    unscreened -= count;
    SelectOp own = op;
    own.rows = op.rows.slice(first, count);
    own.neighbors = op.neighbors.from_row(first);
    own.candidates += size_t(first) * op.candidate_stride;
    work_.stream.select_screened(own, *request->screen,
                                 states + size_t(first) * work_.shape.key_width);
  }
  if (!unscreened) return;
  op.rows.count = unscreened;
  op.logits = work_.logits(unscreened);
  work_.decoder->logits(op.rows, 0, op.logits);
  for (const Group& group : groups) {
    if (group.request->mixer) apply_mixer(group, op.neighbors, op.logits);
  }
  work_.stream.select(op);
}

void Batch::apply_mixer(const Group& group, const Neighbors& neighbors, float* logits) {
  Stream& stream = work_.stream;
  const Neighbors own = neighbors.from_row(group.first);
  const size_t found = size_t(group.count) * own.stride;
  auto distances = download(stream, own.distances, found);
  auto tokens = download(stream, own.tokens, found);
  logits += size_t(group.first) * work_.shape.vocabulary;
  auto mixed = download(stream, logits, size_t(group.count) * work_.shape.vocabulary);
  try {
    (*group.request->mixer)(group.count, {distances.data(), tokens.data(), nullptr, own.stride},
                            mixed.data());
  } catch (...) {  // only its own jobs fail
    for (Search& search : searches_) {
      if (search.job->request.mixer == group.request->mixer)
        search.job->error = std::current_exception();
    }
  }
  stream.upload(logits, mixed.data(), mixed.size() * sizeof(float));
}

void Batch::retire() {
  const auto live = download(work_.stream, live_.get(), searches_.size());
  std::vector<std::vector<char>> blocks;
  std::vector<Transfer> downloads;
  const auto is_read = [&](const Search& search) {
    return !search.live || (sweep_steps_ && search.steps % sweep_steps_ == 0);
  };
  for (size_t i = 0; i < searches_.size(); ++i) {
    Search& search = searches_[i];
    search.live = search.job->cancelled() || search.job->error ? 0 : live[i];
    if (!is_read(search)) continue;
    blocks.emplace_back(search.beam_bytes);
    downloads.push_back({blocks.back().data(), search.beam.get(), search.beam_bytes});
  }
  work_.stream.download_all(downloads);
  auto block = blocks.begin();
  for (Search& search : searches_) {
    if (!is_read(search)) continue;
    const Beam& beam = *reinterpret_cast<const Beam*>(block++->data());
    if (search.live) {
      sweep(search, beam);
      continue;
    }
    Job& job = *search.job;
    job.outputs = read_outputs(beam);
    work_.source_entries.give_back(search.source_entries);
    work_.target_entries.give_back(search.target_entries);
    expected_rows_ -= knnmt::expected_rows(job.request.rules);
    source_tokens_ -= job.request.source.size();
    job.finish(job.error);
  }
  std::erase_if(searches_, [](const Search& search) { return search.live == 0; });
}

void Batch::sweep(Search& search, const Beam& beam) {
  std::vector<int32_t> kept = entries_in_use(beam), dropped;
  std::ranges::sort(search.target_entries);
  std::ranges::set_difference(search.target_entries, kept, std::back_inserter(dropped));
  work_.target_entries.give_back(dropped);
  search.target_entries = std::move(kept);
}

Jobs Batch::jobs() const {
  Jobs jobs;
  for (const Search& search : searches_) jobs.push_back(search.job);
  return jobs;
}

}  // namespace knnmt
