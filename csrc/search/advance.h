// Beam bookkeeping, by fairseq's rules unless `prune_margin` is set.
#pragma once

#include "search/beam.h"

namespace knnmt {

// Describes a live hypothesis as a decoder row. Threads `thread` of `threads` share the work.
KNNMT_PORTABLE void list_row(Beam& beam, int hypothesis, int32_t entry, Row& row, int thread = 0,
                             int threads = 1) {
  const int step = beam.step;
  const Hypothesis& own = beam.hypotheses(step)[hypothesis];
  int32_t* history = beam.history(step, hypothesis);
  int32_t* tokens = beam.tokens(step, hypothesis);
  for (int i = thread; i < step; i += threads) {
    history[i] = beam.history(step - 1, own.parent)[i];
    tokens[i] = beam.tokens(step - 1, own.parent)[i];
  }
  if (thread != 0) return;
  history[step] = entry;
  tokens[step] = beam.nodes()[own.node].token;
  row = {tokens[step],           step,       entry, beam.source_length, beam.source(), history,
         beam.rules.temperature, hypothesis, &beam};
}

// Ranks each group's best extensions into `ranked`, interleaving the groups. Plain beam
// search is one group. Places that no candidate fills score -inf.
KNNMT_PORTABLE int rank_extensions(const Beam& beam, const Candidate* candidates, int stride,
                                   Extension* ranked) {
  const SearchRules& rules = beam.rules;
  const int wanted = candidates_wanted(rules), groups = rules.groups, places = wanted / groups;
  for (int i = 0; i < wanted; ++i) ranked[i] = {0, -1, -kInfinity};
  for (int group = 0; group < groups; ++group) {
    Extension* own = ranked + group;  // strided by `groups`
    for (int hypothesis = group; hypothesis < beam.live; hypothesis += groups) {
      const float so_far = beam.nodes()[beam.hypotheses(beam.step)[hypothesis].node].score;
      for (int rank = 0; rank < wanted; ++rank) {
        const Candidate candidate = candidates[hypothesis * stride + rank];
        float score = so_far + candidate.log_prob;
        const float last = own[(places - 1) * groups].score;
        if (!(score > last)) break;  // penalties only lower it, and the rest are lower still
        if (beam.step > 0) score -= rules.sibling_penalty * (rank + 1);
        for (int i = 0; group > 0 && i < wanted; ++i) {
          if (i % groups < group && ranked[i].token == candidate.token)
            score -= rules.group_penalty;
        }
        if (!(score > last)) continue;
        int place = places - 1;
        for (; place > 0 && own[(place - 1) * groups].score < score; --place)
          own[place * groups] = own[(place - 1) * groups];
        own[place * groups] = {hypothesis, candidate.token, score};
      }
    }
  }
  return wanted;
}

// Each sample goes on with the one token drawn for it.
KNNMT_PORTABLE int extend_samples(const Beam& beam, const Candidate* candidates, int stride,
                                  Extension* extensions) {
  for (int i = 0; i < beam.live; ++i) {
    const Candidate drawn = candidates[i * stride];
    const float so_far = beam.nodes()[beam.hypotheses(beam.step)[i].node].score;
    extensions[i] = {i, drawn.token, so_far + drawn.log_prob};
  }
  return beam.live;
}

// Whether a few more tokens at no cost would still leave it behind one that has ended, or a better
// hypothesis of the next step ends in the same two tokens.
KNNMT_PORTABLE bool is_futile(const Beam& beam, int live, const Node& node) {
  constexpr int kFreeTokens = 2;
  if (node.score / (beam.step + 1 + kFreeTokens) <= beam.mean_to_beat) return true;
  const Node* nodes = beam.nodes();
  for (int i = 0; i < live; ++i) {
    const Node& other = nodes[beam.hypotheses(beam.step + 1)[i].node];
    if (other.token == node.token && nodes[other.parent].token == nodes[node.parent].token)
      return true;
  }
  return false;
}

// `candidates` is [live, stride], and `ranked` is room to work in. The search is over when this
// leaves `live` at 0.
KNNMT_PORTABLE void advance_beam(Beam& beam, const Candidate* candidates, int stride,
                                 Extension (&ranked)[2 * kMaxBeam]) {
  const SearchRules& rules = beam.rules;
  const bool prunes = rules.prune_margin > 0;
  const int count = rules.sampling ? extend_samples(beam, candidates, stride, ranked)
                                   : rank_extensions(beam, candidates, stride, ranked);
  const Hypothesis* current = beam.hypotheses(beam.step);
  Hypothesis* next = beam.hypotheses(beam.step + 1);
  int live = 0;
  for (int i = 0; i < count; ++i) {
    const Extension extension = ranked[i];
    if (!(extension.score > -kInfinity)) continue;
    // A second hypothesis is worth far more than a fifth, so it may be further behind.
    const float margin = rules.prune_margin * (1 - live / (rules.beam + 0.5f));
    if (prunes && extension.score < ranked[0].score - margin) break;
    const Hypothesis& parent = current[extension.hypothesis];
    const Node node{extension.token, parent.node, extension.score};
    if (node.token == rules.eos) {
      if (i < rules.beam && beam.finished_count < rules.beam)
        beam.finished()[beam.finished_count++] = node;
      if (prunes && i == 0)
        beam.mean_to_beat = fmaxf(beam.mean_to_beat, node.score / (beam.step + 1));
    } else if (live < rules.beam && !(prunes && is_futile(beam, live, node))) {
      beam.nodes()[beam.node_count] = node;
      next[live++] = {beam.node_count++, extension.hypothesis, parent.chain, parent.mixing};
    }
  }
  if (beam.finished_count == rules.beam) live = 0;
  if (live == 0 && beam.finished_count == 0) {  // bans left no way on
    const int32_t best = current[0].node;
    beam.finished()[beam.finished_count++] = {rules.eos, best,
                                              beam.nodes()[best].score + kImpossible};
  }
  beam.live = live;
  ++beam.step;
}

}  // namespace knnmt
