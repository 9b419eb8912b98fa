#include "search/beam_block.h"

#include <algorithm>
#include <new>

namespace knnmt {

std::vector<char> make_beam_block(const Request& request, std::span<const int32_t> source_entries) {
  const SearchRules& rules = request.rules;
  const size_t width = rules.beam, steps = rules.max_length + 1;
  Beam header{};
  header.rules = rules;
  if (!request.mixer) header.rule = request.rule;  // a mixer leaves nothing to mix
  header.source_length = source_entries.size();
  header.prefix_length = request.prefix.size();
  header.banned_count = request.banned.size();
  header.live = header.node_count = rules.sampling ? rules.beam : rules.groups;

  uint32_t size = sizeof(Beam);
  const auto place = [&](size_t bytes) { return (size += bytes) - bytes; };
  header.at.source = place(sizeof(int32_t) * header.source_length);
  header.at.prefix = place(sizeof(int32_t) * header.prefix_length);
  header.at.banned = place(sizeof(int32_t) * header.banned_count);
  header.at.hypotheses = place(sizeof(Hypothesis) * 2 * width);
  header.at.finished = place(sizeof(Node) * width);
  header.at.nodes = place(sizeof(Node) * width * steps);
  header.at.histories = place(sizeof(int32_t) * 2 * width * steps);
  header.at.tokens = place(sizeof(int32_t) * 2 * width * steps);

  std::vector<char> block(size);
  const Beam& beam = *new (block.data()) Beam(header);
  std::ranges::copy(source_entries, beam.source());
  std::ranges::copy(request.prefix, beam.prefix());
  std::ranges::copy(request.banned, beam.banned());
  for (int32_t i = 0; i < beam.live; ++i) {
    beam.nodes()[i] = {rules.start, -1, 0};
    beam.hypotheses(0)[i] = {i, 0, i, {}};
  }
  return block;
}

std::vector<int32_t> entries_in_use(const Beam& beam) {
  std::vector<int32_t> entries;
  const auto history = [&](int hypothesis) {
    return beam.history(beam.step - 1, beam.hypotheses(beam.step)[hypothesis].parent);
  };
  for (int i = 0; i < beam.live; ++i) {
    const int32_t *own = history(i), *end = own + beam.step;
    entries.insert(entries.end(), i ? std::mismatch(own, end, history(i - 1)).first : own, end);
  }
  std::ranges::sort(entries);
  entries.erase(std::ranges::unique(entries).begin(), entries.end());
  return entries;
}

std::vector<Output> read_outputs(const Beam& beam) {
  std::vector<Output> outputs(beam.finished_count);
  for (int i = 0; i < beam.finished_count; ++i) {
    for (Node node = beam.finished()[i]; node.parent >= 0; node = beam.nodes()[node.parent]) {
      outputs[i].tokens.push_back(node.token);
      outputs[i].scores.push_back(node.score);
    }
    std::ranges::reverse(outputs[i].tokens);
    std::ranges::reverse(outputs[i].scores);
  }
  return outputs;
}

}  // namespace knnmt
