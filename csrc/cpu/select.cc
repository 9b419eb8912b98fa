#include "cpu/select.h"

#include "cpu/sampling.h"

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

}  // namespace

void select_row(const SelectOp& op, int index, float* logits, int count, Listed listed) {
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
