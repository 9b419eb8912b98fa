#include "cpu/distribution.h"

#include "cpu/allocate.h"

namespace knnmt::cpu {

Distribution::Distribution(const float* logits, int vocabulary, float temperature,
                           const MixingRule& rule, const float* all_distances,
                           const int32_t* all_tokens, MixingState& state, bool normalized,
                           Listed listed)
    : logits_(logits), listed_(listed.tokens), vocabulary_(vocabulary), scale_(1 / temperature) {
  thread_local HostScratch<float> scratch;
  float* maxima = scratch.reserve(vocabulary / kBlock + 1);
  const float top = kernels().block_maxima(logits, vocabulary, maxima);
  maxima_ = maxima;
  log_total_ =
      normalized ? 0
                 : top * scale_ + logf(kernels().sum_exp(logits, vocabulary, maxima, top, scale_));
  if (listed.tokens) log_total_ = log_add(log_total_, listed.log_rest);

  float distances[kMaxNeighbors];
  int32_t tokens[kMaxNeighbors];
  for (int i = 0; i < rule.k; ++i) {
    if (all_tokens[i] < 0 || !(all_distances[i] < kInfinity)) continue;
    distances[found] = all_distances[i];
    tokens[found] = all_tokens[i];
    neighbor_log_probs[found++] = model_log_prob(all_tokens[i]);
  }
  if (!found) return;

  const int block = std::find(maxima, maxima + (vocabulary - 1) / kBlock, top) - maxima;
  const int best =
      token_at(std::find(logits + block * kBlock, logits + vocabulary - 1, top) - logits);
  mix = decide(rule, {distances, tokens, neighbor_log_probs, found, model_log_prob(best), best},
               state, features);

  const float nearest = *std::min_element(distances, distances + found);
  float total = 0;
  for (int i = 0; i < found; ++i) total += votes[i] = vote(mix, distances[i], nearest);
  for (int i = 0; i < found; ++i) {
    votes[i] /= total;
    const Vote* earlier = find(tokens[i]);
    if (!earlier) voted[voted_count++] = {tokens[i], 0};
    voted[earlier ? earlier - voted : voted_count - 1].prob += votes[i];
  }
}

const Distribution::Vote* Distribution::find(int token) const {
  for (int i = 0; i < voted_count; ++i) {
    if (voted[i].token == token) return voted + i;
  }
  return nullptr;
}

float Distribution::knn_prob(int token) const {
  const Vote* own = find(token);
  return own ? own->prob : 0;
}

void Distribution::write(float* output) const {
  float mixed[kMaxNeighbors];
  for (int i = 0; i < voted_count; ++i)
    mixed[i] = interpolate(mix.weight, voted[i].prob, model_log_prob(voted[i].token));
  kernels().rescale(logits_, vocabulary_, scale_, log1pf(-mix.weight) - log_total_, output);
  for (int i = 0; i < voted_count; ++i) {
    if (voted[i].token < vocabulary_) output[voted[i].token] = mixed[i];
  }
}

}  // namespace knnmt::cpu
