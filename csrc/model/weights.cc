#include "model/weights.h"

#include <string>

namespace knnmt {
namespace {

void expect(const char* what, int expected, int got) {
  if (expected == got) return;
  throw std::invalid_argument("expected " + std::string(what) + " of " + std::to_string(expected) +
                              ", got " + std::to_string(got));
}

struct Loader {
  const Device& device;
  std::vector<Buffer>& constants;

  const float* floats(const float* host, size_t count) {
    if (!host) return nullptr;
    constants.push_back(device.constant(host, count * sizeof(float)));
    return static_cast<const float*>(constants.back().get());
  }

  TableView table(TableView view) {
    view.data = floats(view.data, size_t(view.rows) * view.columns);
    return view;
  }

  NormWeights norm(NormWeights weights, int width) {
    expect("a norm width", width, weights.width);
    weights.gain = floats(weights.gain, width);
    weights.bias = floats(weights.bias, width);
    return weights;
  }

  std::unique_ptr<Matrix> matrix(const std::vector<LinearView>& parts, int outputs, int inputs,
                                 Inputs kind = Inputs::kAny) {
    for (const LinearView& part : parts) {
      expect("a layer with an output width", outputs, part.outputs);
      expect("a layer with an input width", inputs, part.inputs);
    }
    return device.pack(parts, kind);
  }

  AttentionWeights attention(const AttentionSpec& spec, const std::vector<LinearView>& inputs,
                             const StackWeights& stack) {
    return {norm(spec.norm, stack.width), matrix(inputs, stack.attention_width, stack.width),
            matrix({spec.output}, stack.width, stack.attention_width)};
  }

  LayerWeights layer(const LayerSpec& spec, const StackWeights& stack) {
    LayerWeights layer;
    const AttentionSpec& self = spec.self_attention;
    layer.self_attention = attention(self, {self.query, self.key, self.value}, stack);
    if (const auto& cross = spec.cross_attention)
      layer.cross_attention = attention(*cross, {cross->query}, stack);
    const int inner = spec.inner.outputs;
    const bool rectified = stack.activation == Activation::kRelu && !spec.gate;
    layer.feed_forward_norm = norm(spec.feed_forward_norm, stack.width);
    layer.inner = matrix({spec.inner}, inner, stack.width);
    if (spec.gate) layer.gate = matrix({*spec.gate}, inner, stack.width);
    layer.outer =
        matrix({spec.outer}, stack.width, inner, rectified ? Inputs::kRectified : Inputs::kAny);
    return layer;
  }

  StackWeights stack(const StackSpec& spec) {
    if (spec.layers.empty()) throw std::invalid_argument("expected at least one layer");
    StackWeights stack;
    stack.width = spec.embeddings.columns;
    stack.attention_width = spec.layers[0].self_attention.query.outputs;
    stack.heads = spec.heads;
    stack.activation = spec.activation;
    stack.pre_norm = spec.pre_norm;
    stack.embedding_scale = spec.embedding_scale;
    if (spec.heads < 1 || stack.attention_width % spec.heads)
      throw std::invalid_argument("expected a number of heads that divides the attention width");
    if (spec.positions.data) expect("a position width", stack.width, spec.positions.columns);
    if (spec.relative_bias.data) expect("a bias head count", spec.heads, spec.relative_bias.rows);
    stack.embeddings = table(spec.embeddings);
    stack.positions = table(spec.positions);
    stack.relative_bias = table(spec.relative_bias);
    if (spec.embedding_norm) stack.embedding_norm = norm(*spec.embedding_norm, stack.width);
    if (spec.final_norm) stack.final_norm = norm(*spec.final_norm, stack.width);
    for (const LayerSpec& each : spec.layers) stack.layers.push_back(layer(each, stack));
    return stack;
  }
};

}  // namespace

TransformerWeights::TransformerWeights(const TransformerSpec& spec, const Device& device)
    : unknown(spec.unknown), key(spec.key) {
  Loader load{device, constants_};
  encoder = load.stack(spec.encoder);
  decoder = load.stack(spec.decoder);
  std::vector<LinearView> cross;
  for (const LayerSpec& layer : spec.decoder.layers) {
    if (!layer.cross_attention) throw std::invalid_argument("expected cross-attention");
    cross.push_back(layer.cross_attention->key);
    cross.push_back(layer.cross_attention->value);
  }
  cross_keys_values = load.matrix(cross, decoder.attention_width, encoder.width);
  output = load.matrix({spec.output}, decoder.embeddings.rows, decoder.width, Inputs::kFinalStates);
  if (unknown < 0 || unknown >= output->outputs)
    throw std::invalid_argument("expected an unknown token inside the vocabulary");
}

}  // namespace knnmt
