#include "cpu/select.h"

#include "cpu/distribution.h"

namespace knnmt::cpu {
namespace {

// The best `size` tokens after bans and penalties.
void rank_tokens(const Distribution& distribution, const Beam& beam, int hypothesis,
                 Candidate* places, int size) {
  const SearchRules& rules = beam.rules;
  distribution.best(places, size, [&](int token) {
    return !is_edited(rules, token) && !is_banned(beam, hypothesis, token);
  });
  BestList list(places, size);
  const auto offer = [&](int token) {
    if (!is_banned(beam, hypothesis, token))
      list.offer({edited(beam, token, distribution.log_prob(token)), token});
  };
  offer(rules.eos);
  if (rules.unk != rules.eos) offer(rules.unk);
}

// Draws from the allowed tokens, in order of id. Top-p overrides top-k, as in fairseq.
Candidate draw_token(const Distribution& distribution, const Beam& beam, int hypothesis,
                     float* logits, int vocabulary) {
  const SearchRules& rules = beam.rules;
  thread_local std::vector<Candidate> pool;
  pool.clear();
  if (rules.top_p <= 0 && rules.top_k > 0 && rules.top_k <= kMaxNeighbors) {
    pool.resize(rules.top_k);
    rank_tokens(distribution, beam, hypothesis, pool.data(), rules.top_k);
  } else {
    Candidate best;
    rank_tokens(distribution, beam, hypothesis, &best, 1);
    // All tokens this unlikely together have less than a millionth of the best one's probability.
    const float negligible = best.log_prob + std::log(1e-6f / vocabulary);
    for (int i = 0; i < distribution.voted_count; ++i) {
      const int token = distribution.voted[i].token;
      if (token >= vocabulary && !is_banned(beam, hypothesis, token))
        pool.push_back({distribution.log_prob(token), token});
    }
    distribution.write(logits);
    for (const int token : {rules.eos, rules.unk})
      logits[token] = edited(beam, token, logits[token]);
    for (int token = 0; token < vocabulary; ++token) {
      if (logits[token] > negligible && !is_banned(beam, hypothesis, token))
        pool.push_back({logits[token], token});
    }
    size_t kept = pool.size();
    if (rules.top_p > 0) {
      double mass = 0;
      size_t sorted = 0;
      for (kept = 0; kept < pool.size() && mass < rules.top_p; ++kept) {
        if (kept == sorted) {  // the nucleus is usually tiny, so sort no more than it takes
          sorted = std::min(pool.size(), 8 * sorted + 32);
          std::partial_sort(pool.begin() + kept, pool.begin() + sorted, pool.end(), outranks);
        }
        mass += expf(pool[kept].log_prob);
      }
    } else if (rules.top_k > 0 && size_t(rules.top_k) < kept) {
      kept = rules.top_k;
      std::nth_element(pool.begin(), pool.begin() + kept, pool.end(), outranks);
    }
    pool.resize(kept);
  }
  if (rules.top_p > 0 || rules.top_k > 0) std::ranges::sort(pool, {}, &Candidate::token);

  Candidate drawn{-kInfinity, -1};
  for (const Candidate& candidate : pool) drawn = outranks(candidate, drawn) ? candidate : drawn;
  const float top = drawn.log_prob;
  double total = 0;
  for (const Candidate& candidate : pool) total += expf(candidate.log_prob - top);
  double remaining = uniform(beam, hypothesis) * total;
  for (const Candidate& candidate : pool) {
    if ((remaining -= expf(candidate.log_prob - top)) < 0) return candidate;
  }
  return drawn;
}

}  // namespace

void select_row(const SelectOp& op, int index, float* logits, int count, const int32_t* listed) {
  const Row& row = op.rows.data[index];
  const Beam& beam = *row.beam;
  const Neighbors neighbors = op.neighbors.from_row(index);
  Candidate* places = op.candidates + size_t(index) * op.candidate_stride;
  const Distribution distribution(logits, count, row.temperature, beam.rule, neighbors.distances,
                                  neighbors.tokens,
                                  beam.hypotheses(beam.step)[row.hypothesis].mixing, false, listed);
  const int wanted = candidates_wanted(beam.rules);
  if (const int token = forced_token(beam); token >= 0) {
    BestList::empty(places, wanted)
        .offer({fmaxf(edited(beam, token, distribution.log_prob(token)), kImpossible), token});
  } else if (beam.rules.sampling) {
    places[0] = draw_token(distribution, beam, row.hypothesis, logits, count);
  } else {
    rank_tokens(distribution, beam, row.hypothesis, places, wanted);
  }
}

void average_row(const AverageOp& op, int index) {
  const float temperature = op.rows.data[index].temperature;
  const float* logits = op.logits + size_t(index) * op.vocabulary;
  float* mean = op.mean + size_t(index) * op.vocabulary;
  MixingState unused;
  const Distribution member(logits, op.vocabulary, temperature, {}, nullptr, nullptr, unused);
  const float factor = op.member + 1 == op.members ? temperature : 1;
  for (int token = 0; token < op.vocabulary; ++token) {
    const float own = member.model_log_prob(token);
    mean[token] = factor * (op.member ? log_add(mean[token], own) : own);
  }
}

}  // namespace knnmt::cpu
