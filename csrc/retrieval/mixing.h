// How neighbours are mixed into the model's distribution:
//   p(y) = weight * p_knn(y) + (1 - weight) * p_model(y)
//   p_knn(y) ~ sum over neighbours of token y of exp(-distance / T)
// The paper fixes weight and T. By default a small network sets both from the evidence;
// knnmt/store/fitting.py fits it.
#pragma once

#include "backend/portable.h"

namespace knnmt {

constexpr int kMaxNeighbors = 1024;
constexpr int kFeatures = 14;
constexpr int kHiddenUnits = 24;
constexpr int kRuleOutputs = 2;
// Stands in for lower log-probabilities, and for tokens that only a store can write.
constexpr float kLogProbFloor = -16.0f;
// The network's lowest temperature is the rule's scale divided by this.
constexpr float kSharpest = 32;

struct MixingNetwork {
  float hidden[kHiddenUnits][kFeatures + 1];  // each row ends in its bias
  float output[kRuleOutputs][kHiddenUnits + 1];
};

struct MixingRule {
  int32_t k = 0;           // 0: no retrieval
  int32_t evidence_k = 0;  // how many neighbours the network was fitted on
  float scale = 1;         // a typical distance
  float temperature = 0;   // fixed if positive
  float weight = -1;       // fixed if not negative
  MixingNetwork network;
};

// What a hypothesis remembers of the steps so far.
struct MixingState {
  float steps = 0;
  float remoteness = 0;  // summed over steps, as are the others
  float support = 0;
};

// One row's neighbours, nearest first, and what the model makes of them.
struct Evidence {
  const float* distances;
  const int32_t* tokens;
  const float* log_probs;  // the model's, for each neighbour's token
  int count;               // without the missing ones
  float best_log_prob;
  int32_t best_token;
};

struct Mix {
  float weight, inverse_temperature;
};

// Fills the network's inputs, each of order one, and moves the state on. Needs a neighbour.
KNNMT_PORTABLE void describe(const MixingRule& rule, const Evidence& row, MixingState& state,
                             float* features) {
  const int count = row.count < rule.evidence_k ? row.count : rule.evidence_k;
  const auto remoteness = [&](int rank) {
    return logf(row.distances[rank < count ? rank : count - 1] / rule.scale + 0.05f);
  };
  float total = 0, nearest_share = 0, best_share = 0, model_mass = 0, distinct = 0;
  int first_rival = count;
  for (int i = 0; i < count; ++i) {
    const float share = expf((row.distances[0] - row.distances[i]) * 4 / rule.scale);
    total += share;
    model_mass += share * expf(row.log_probs[i]);
    if (row.tokens[i] == row.best_token) best_share += share;
    if (row.tokens[i] == row.tokens[0]) {
      nearest_share += share;
    } else if (first_rival == count) {
      first_rival = i;
    }
    int earlier = 0;
    while (row.tokens[earlier] != row.tokens[i]) ++earlier;
    distinct += earlier == i;
  }
  state.steps += 1;
  state.remoteness += remoteness(0);
  state.support += best_share / total;
  features[0] = remoteness(0);
  features[1] = remoteness(1);
  features[2] = remoteness(count - 1);
  features[3] = remoteness(first_rival);
  features[4] = nearest_share / total;
  features[5] = best_share / total;
  features[6] = distinct / count;
  features[7] = model_mass / total;
  features[8] = fmaxf(row.log_probs[0], kLogProbFloor) / 8;
  features[9] = expf(row.best_log_prob);
  features[10] = logf(total) / 2;
  features[11] = state.remoteness / state.steps;
  features[12] = state.support / state.steps;
  features[13] = 1 / sqrtf(state.steps);
}

KNNMT_PORTABLE float affine(const float* weights, const float* inputs, int count) {
  float sum = weights[count];
  for (int i = 0; i < count; ++i) sum += weights[i] * inputs[i];
  return sum;
}

KNNMT_PORTABLE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// `features` receives kFeatures values if the network is consulted.
KNNMT_PORTABLE Mix decide(const MixingRule& rule, const Evidence& row, MixingState& state,
                          float* features) {
  if (row.count == 0) return {0, 0};
  if (rule.weight >= 0 && rule.temperature > 0) return {rule.weight, 1 / rule.temperature};
  describe(rule, row, state, features);
  float hidden[kHiddenUnits], outputs[kRuleOutputs];
  for (int i = 0; i < kHiddenUnits; ++i)
    hidden[i] = fmaxf(affine(rule.network.hidden[i], features, kFeatures), 0);
  for (int i = 0; i < kRuleOutputs; ++i)
    outputs[i] = affine(rule.network.output[i], hidden, kHiddenUnits);
  const float weight = rule.weight >= 0 ? rule.weight : sigmoid(fminf(outputs[0], 12));
  if (rule.temperature > 0) return {weight, 1 / rule.temperature};
  return {weight, kSharpest * sigmoid(outputs[1]) / rule.scale};
}

// One neighbour's vote, before the votes are normalised. Measuring from the nearest neighbour
// keeps a low temperature from rounding them all to zero.
KNNMT_PORTABLE float vote(const Mix& mix, float distance, float nearest) {
  return expf((nearest - distance) * mix.inverse_temperature);
}

KNNMT_PORTABLE float log_add(float a, float b) {
  const float larger = fmaxf(a, b);
  return larger == -kInfinity ? larger : larger + log1pf(expf(-fabsf(a - b)));
}

// log(weight * knn_prob + (1 - weight) * exp(log_prob)), exact when either term is zero.
KNNMT_PORTABLE float interpolate(float weight, float knn_prob, float log_prob) {
  const float model = log1pf(-weight) + log_prob;
  return weight * knn_prob > 0 ? log_add(model, logf(weight * knn_prob)) : model;
}

}  // namespace knnmt
