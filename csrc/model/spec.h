// A checkpoint in host memory; knnmt/models/spec.py describes each field.
#pragma once

#include <optional>
#include <vector>

#include "backend/backend.h"

namespace knnmt {

struct TableView {
  const float* data = nullptr;
  int rows = 0, columns = 0;
};

struct AttentionSpec {
  NormWeights norm;
  LinearView query, key, value, output;
};

struct LayerSpec {
  AttentionSpec self_attention;
  std::optional<AttentionSpec> cross_attention;
  NormWeights feed_forward_norm;
  LinearView inner, outer;
  std::optional<LinearView> gate;
};

struct StackSpec {
  TableView embeddings, positions, relative_bias;
  float embedding_scale;
  std::optional<NormWeights> embedding_norm, final_norm;
  std::vector<LayerSpec> layers;
  int heads;
  Activation activation;
  bool pre_norm;
};

// Which decoder state is a store's key.
enum class KeyType { kFeedForwardInput, kLayerOutput, kFinal };

struct TransformerSpec {
  StackSpec encoder, decoder;
  LinearView output;
  int unknown;
  KeyType key;
};

}  // namespace knnmt
