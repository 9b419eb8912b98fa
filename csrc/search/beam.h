// One sentence's search: its rules, and its state in one relocatable block of device memory.
#pragma once

#include "backend/ops.h"
#include "backend/portable.h"
#include "retrieval/mixing.h"

namespace knnmt {

constexpr int kMaxBeam = 256;
// The score of a token that must be taken although its probability is zero.
constexpr float kImpossible = -1e4f;

// knnmt/options.py describes those that users set.
struct SearchRules {
  int32_t beam = 1, min_length = 1, max_length = 0, no_repeat_ngram = 0;
  int32_t start = 0, eos = 0, unk = 0;
  float unk_penalty = 0, temperature = 1;
  bool free_eos = false;  // from min_length on, eos scores 0

  bool sampling = false;
  int32_t top_k = 0;
  float top_p = 0;
  uint64_t seed = 0;

  int32_t groups = 1;
  float group_penalty = 0, sibling_penalty = 0;

  // If positive: drop hypotheses this far behind the best (less, as the beam fills), merge those
  // that end alike, and, once the best has ended, drop those that are unlikely to beat it.
  float prune_margin = 0;
};

// A token of some hypothesis. Children point to parents, so no prefix is copied.
struct Node {
  int32_t token, parent;
  float score;  // summed from the start
};

struct Hypothesis {
  int32_t node;
  int32_t parent;  // its place among the previous step's hypotheses
  int32_t chain;   // tells samples' random numbers apart
  MixingState mixing;
};

// A hypothesis and a token that may follow it.
struct Extension {
  int32_t hypothesis, token;
  float score;
};

struct Beam {
  SearchRules rules;
  MixingRule rule;
  int32_t source_length, prefix_length, banned_count;
  int32_t step, live, finished_count, node_count;
  // When pruning: the best mean score of a hypothesis that was in the lead as it ended.
  float mean_to_beat = -kInfinity;

  // Byte offsets from `this` of the arrays that follow it.
  struct {
    uint32_t source, prefix, banned, hypotheses, finished, nodes, histories, tokens;
  } at;

  template <class T>
  KNNMT_PORTABLE T* array(uint32_t offset) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(this) + offset);
  }

  KNNMT_PORTABLE int32_t* source() const { return array<int32_t>(at.source); }
  KNNMT_PORTABLE int32_t* prefix() const { return array<int32_t>(at.prefix); }
  KNNMT_PORTABLE int32_t* banned() const { return array<int32_t>(at.banned); }
  KNNMT_PORTABLE Node* nodes() const { return array<Node>(at.nodes); }
  // The eos that ends each finished hypothesis.
  KNNMT_PORTABLE Node* finished() const { return array<Node>(at.finished); }

  // These have one copy for even steps and one for odd.
  KNNMT_PORTABLE Hypothesis* hypotheses(int when) const {
    return array<Hypothesis>(at.hypotheses) + (when & 1) * rules.beam;
  }
  KNNMT_PORTABLE int32_t* history(int when, int hypothesis) const {
    return array<int32_t>(at.histories) + line(when, hypothesis);
  }
  KNNMT_PORTABLE int32_t* tokens(int when, int hypothesis) const {
    return array<int32_t>(at.tokens) + line(when, hypothesis);
  }
  KNNMT_PORTABLE int line(int when, int hypothesis) const {
    return ((when & 1) * rules.beam + hypothesis) * (rules.max_length + 1);
  }
};

KNNMT_PORTABLE int candidates_wanted(const SearchRules& rules) {
  if (rules.sampling) return 1;
  // Half may be eos, and the beam must still be filled.
  return rules.prune_margin > 0 ? rules.beam : 2 * rules.beam;
}

// The only token allowed at this step, or -1.
KNNMT_PORTABLE int forced_token(const Beam& beam) {
  if (beam.step >= beam.rules.max_length) return beam.rules.eos;
  return beam.step < beam.prefix_length ? beam.prefix()[beam.step] : -1;
}

// Offers `take` each token that may not come next, until it takes one. Some come more than once.
template <class Take>
KNNMT_PORTABLE bool any_banned(const Beam& beam, int hypothesis, Take take) {
  if (beam.step < beam.rules.min_length && take(beam.rules.eos)) return true;
  for (int i = 0; i < beam.banned_count; ++i) {
    if (take(beam.banned()[i])) return true;
  }
  const int context = beam.rules.no_repeat_ngram - 1;
  if (context < 0) return false;
  const int32_t* past = beam.tokens(beam.step, hypothesis);  // [step + 1], the start included
  for (int end = context; end <= beam.step; ++end) {
    int same = 0;
    while (same < context && past[end - 1 - same] == past[beam.step - same]) ++same;
    if (same == context && take(past[end])) return true;
  }
  return false;
}

KNNMT_PORTABLE bool is_banned(const Beam& beam, int hypothesis, int token) {
  return any_banned(beam, hypothesis, [token](int banned) { return banned == token; });
}

// Whether `edited` may change this token's score, so that it cannot be ranked by its logit.
KNNMT_PORTABLE bool is_edited(const SearchRules& rules, int token) {
  return token == rules.unk || token == rules.eos;
}

KNNMT_PORTABLE float edited(const Beam& beam, int token, float log_prob) {
  const SearchRules& rules = beam.rules;
  if (rules.free_eos && token == rules.eos && beam.step >= rules.min_length) return 0;
  return token == rules.unk ? log_prob - rules.unk_penalty : log_prob;
}

// Ties go to the lower id, so that results do not depend on the order of evaluation.
KNNMT_PORTABLE bool outranks(Candidate a, Candidate b) {
  return a.log_prob > b.log_prob || (a.log_prob == b.log_prob && a.token < b.token);
}

// A number in [0, 1) that depends on the seed, the chain and the step alone (SplitMix64).
KNNMT_PORTABLE double uniform(const Beam& beam, int hypothesis) {
  const uint64_t chain = beam.hypotheses(beam.step)[hypothesis].chain;
  uint64_t x = beam.rules.seed + ((chain << 32) + beam.step + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return ((x ^ (x >> 31)) >> 11) * 0x1p-53;
}

}  // namespace knnmt
