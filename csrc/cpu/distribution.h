// One row's mixed distribution, held as logits plus the few tokens that neighbours voted for.
#pragma once

#include <vector>

#include "cpu/best.h"

namespace knnmt::cpu {

// The tokens that a row has logits for, in ascending order, when that is not all of them.
struct Listed {
  const int32_t* tokens = nullptr;
  float log_rest = -kInfinity;  // the others' part of the softmax's denominator
};

class Distribution {
 public:
  // Reads `rule.k` neighbours, of which those with a negative token are missing. The fixed rule
  // takes them in any order. Only one of these may be alive on a thread at a time. With `listed`,
  // `vocabulary` counts its tokens.
  Distribution(const float* logits, int vocabulary, float temperature, const MixingRule& rule,
               const float* distances, const int32_t* tokens, MixingState& state,
               bool normalized = false, Listed listed = {});

  float model_log_prob(int token) const {
    const int place = place_of(token);
    return place < vocabulary_ ? logits_[place] * scale_ - log_total_ : -kInfinity;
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
              [&](int place) { return allowed(token_at(place)) && !is_voted(token_at(place)); });
    for (int i = 0; i < size && places[i].token >= 0; ++i) {
      const int token = token_at(places[i].token);
      places[i] = {interpolate(mix.weight, 0, model_log_prob(token)), token};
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

  int token_at(int place) const { return listed_ ? listed_[place] : place; }
  int place_of(int token) const {
    if (!listed_) return token;
    const int place = std::lower_bound(listed_, listed_ + vocabulary_, token) - listed_;
    return place < vocabulary_ && listed_[place] == token ? place : vocabulary_;
  }

  const float* logits_;
  const int32_t* listed_;
  const float* maxima_;
  int vocabulary_;
  float scale_, log_total_;
};

}  // namespace knnmt::cpu
