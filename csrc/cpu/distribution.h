// One row's mixed distribution, held as logits plus the few tokens that neighbours voted for.
#pragma once

#include <vector>

#include "cpu/best.h"

namespace knnmt::cpu {

class Distribution {
 public:
  // Reads `rule.k` neighbours, of which those with a negative token are missing. The fixed rule
  // takes them in any order. Only one of these may be alive on a thread at a time.
  Distribution(const float* logits, int vocabulary, float temperature, const MixingRule& rule,
               const float* distances, const int32_t* tokens, MixingState& state);

  float model_log_prob(int token) const {
    return token < vocabulary_ ? logits_[token] * scale_ - log_total_ : -kInfinity;
  }
  float knn_prob(int token) const;
  float log_prob(int token) const {
    return interpolate(mix.weight, knn_prob(token), model_log_prob(token));
  }

  // The decoding form: the best tokens lie among the model's own best and the neighbours'.
  template <class Allowed>
  void best(Candidate* places, int size, const Allowed& allowed) const {
    BestList list = BestList::empty(places, size);
    list.scan(logits_, vocabulary_, maxima_,
              [&](int token) { return allowed(token) && !is_voted(token); });
    for (int i = 0; i < size && places[i].token >= 0; ++i) {
      places[i].log_prob = interpolate(mix.weight, 0, model_log_prob(places[i].token));
    }
    for (int i = 0; i < voted_count; ++i) {
      const int token = voted[i].token;
      if (allowed(token))
        list.offer({interpolate(mix.weight, voted[i].prob, model_log_prob(token)), token});
    }
  }

  // The dense form, for the model's vocabulary. `output` may be the logits, which ends this object.
  void write(float* output) const;

  struct Vote {
    int32_t token;
    float prob;
  };

  Mix mix{};
  float features[kFeatures] = {};
  int found = 0;  // neighbours that are not missing; these two have one value for each
  float neighbor_log_probs[kMaxNeighbors], votes[kMaxNeighbors];
  int voted_count = 0;
  Vote voted[kMaxNeighbors];

 private:
  const Vote* find(int token) const;
  bool is_voted(int token) const { return find(token) != nullptr; }

  const float* logits_;
  const float* maxima_;
  int vocabulary_;
  float scale_, log_total_;
};

}  // namespace knnmt::cpu
