// A Transformer's weights on a device, with their shapes checked.
#pragma once

#include "model/spec.h"

namespace knnmt {

struct AttentionWeights {
  NormWeights norm;
  std::unique_ptr<Matrix> input;  // query, key and value; for cross-attention the query alone
  std::unique_ptr<Matrix> output;
};

struct LayerWeights {
  AttentionWeights self_attention, cross_attention;
  NormWeights feed_forward_norm;
  std::unique_ptr<Matrix> inner, gate, outer;
};

struct StackWeights {
  TableView embeddings, positions, relative_bias;
  float embedding_scale;
  std::optional<NormWeights> embedding_norm, final_norm;
  std::vector<LayerWeights> layers;
  int width, attention_width, heads;
  Activation activation;
  bool pre_norm;
};

class TransformerWeights {
 public:
  // The spec's arrays must outlive this.
  TransformerWeights(const TransformerSpec& spec, const Device& device);

  StackWeights encoder, decoder;
  std::unique_ptr<Matrix> cross_keys_values;  // every decoder layer's, in one product
  std::unique_ptr<Matrix> output;
  int unknown;
  KeyType key;

 private:
  std::vector<Buffer> constants_;
};

}  // namespace knnmt
