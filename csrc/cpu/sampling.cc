#include "cpu/sampling.h"

#include <span>

#include "cpu/allocate.h"

namespace knnmt::cpu {
namespace {

// How many nats behind the best to look for the likeliest tokens. A million tokens past the last
// have no chance worth a draw.
constexpr float kDepths[] = {4, 6, 8, 10, 13, 16, 20, 32};

// The log-probabilities of the tokens that may be drawn, and -inf for the others.
struct Drawable {
  const float* log_probs;
  int vocabulary;
  const float* maxima;            // of blocks
  std::vector<Candidate> beyond;  // tokens that only a store can write
  float top;
};

Drawable write_drawable(const Distribution& distribution, const Beam& beam, int hypothesis,
                        float* logits, int vocabulary) {
  thread_local HostScratch<float> scratch;
  float* maxima = scratch.reserve(vocabulary / kBlock + 1);
  Drawable row{logits, vocabulary, maxima, {}, -kInfinity};
  for (const auto& [token, prob] : std::span(distribution.voted, distribution.voted_count)) {
    if (token < vocabulary || is_banned(beam, hypothesis, token)) continue;
    row.beyond.push_back({distribution.log_prob(token), token});
    row.top = std::max(row.top, row.beyond.back().log_prob);
  }
  distribution.write(logits);
  const SearchRules& rules = beam.rules;
  for (const int token : {rules.eos, rules.unk}) logits[token] = edited(beam, token, logits[token]);
  any_banned(beam, hypothesis, [&](int token) {
    if (token >= 0 && token < vocabulary) logits[token] = -kInfinity;
    return false;
  });
  row.top = std::max(row.top, kernels().block_maxima(logits, vocabulary, maxima));
  return row;
}

std::vector<Candidate> list_above(const Drawable& row, float bar) {
  thread_local HostScratch<int32_t> scratch;
  int32_t* tokens = scratch.reserve(row.vocabulary + kBlock);
  const int count = kernels().list_above(row.log_probs, row.vocabulary, row.maxima, bar, tokens);
  std::vector<Candidate> listed(count);
  for (int i = 0; i < count; ++i) listed[i] = {row.log_probs[tokens[i]], tokens[i]};
  for (const Candidate& each : row.beyond) {
    if (each.log_prob >= bar) listed.push_back(each);
  }
  return listed;
}

// The top-p or the top-k tokens, in order of id. Top-p overrides top-k, as in fairseq.
std::vector<Candidate> likeliest(const Drawable& row, const SearchRules& rules) {
  const double wanted = rules.top_p > 0 ? rules.top_p : rules.top_k;
  const auto worth = [&](Candidate each) { return rules.top_p > 0 ? expf(each.log_prob) : 1; };
  std::vector<Candidate> listed;
  for (const float depth : kDepths) {
    listed = list_above(row, row.top - depth);
    double total = 0;
    for (const Candidate& each : listed) total += worth(each);
    if (total < wanted) continue;
    std::ranges::sort(listed, outranks);
    size_t kept = 0;
    for (total = 0; kept < listed.size() && total < wanted; ++kept) total += worth(listed[kept]);
    listed.resize(kept);
    break;
  }
  std::ranges::sort(listed, {}, &Candidate::token);
  return listed;
}

}  // namespace

// Walks the tokens until a random share of their probability is passed; cuda/sampling.cuh has the
// same order. Untruncated, it passes the vocabulary a block at a time.
Candidate draw_token(const Distribution& distribution, const Beam& beam, int hypothesis,
                     float* logits, int vocabulary) {
  const Drawable row = write_drawable(distribution, beam, hypothesis, logits, vocabulary);
  if (!(row.top > -kInfinity)) return {-kInfinity, -1};
  const bool truncated = beam.rules.top_p > 0 || beam.rules.top_k > 0;
  const std::vector<Candidate> listed = truncated ? likeliest(row, beam.rules) : row.beyond;
  std::vector<float> blocks(truncated ? 0 : (vocabulary + kBlock - 1) / kBlock);
  double total = 0;
  for (const Candidate& each : listed) total += expf(each.log_prob - row.top);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int size = std::min<int>(kBlock, vocabulary - i * kBlock);
    total += blocks[i] = kernels().sum_exp(logits + i * kBlock, size, row.maxima + i, row.top, 1);
  }

  double remaining = uniform(beam, hypothesis) * total;
  for (const Candidate& each : listed) {
    if ((remaining -= expf(each.log_prob - row.top)) < 0) return each;
  }
  size_t block = 0;
  while (block < blocks.size() && remaining >= blocks[block]) remaining -= blocks[block++];
  for (int token = block * kBlock; !truncated && token < vocabulary; ++token) {
    if ((remaining -= expf(logits[token] - row.top)) < 0) return {logits[token], token};
  }
  const std::vector<Candidate> best = list_above(row, row.top);  // rounding left a remainder
  return best.empty() ? Candidate{-kInfinity, -1} : best[0];
}

}  // namespace knnmt::cpu
