#include "model/transformer.h"

#include <algorithm>
#include <climits>

#include "model/weights.h"

namespace knnmt {
namespace {

// Keys and values of all layers, one entry a token.
class CachePool {
 public:
  // The padding keeps one layer's keys from all landing in the same sets of the CPU's cache.
  CachePool(size_t elements, size_t element_bytes)
      : stride_(elements + 64), entry_bytes_(stride_ * element_bytes) {}

  void reserve(Stream& stream, int entries) {
    if (entries > capacity_) {
      const int capacity = std::max<int>(2 * entries, stream.free_room() / entry_bytes_);
      Buffer larger = stream.allocate(entry_bytes_ * capacity);
      if (used_) stream.copy(larger.get(), buffer_.get(), entry_bytes_ * used_);
      buffer_ = larger;
      capacity_ = capacity;
    }
    used_ = std::max(used_, entries);
  }

  CacheView at(size_t offset) const { return {buffer_.get(), stride_, offset}; }

 private:
  size_t stride_, entry_bytes_;
  Buffer buffer_;
  int capacity_ = 0, used_ = 0;
};

class TransformerDecoder : public Decoder {
 public:
  TransformerDecoder(const TransformerWeights& weights, size_t element_bytes, Stream& stream)
      : weights_(weights),
        stream_(stream),
        source_pool_(
            std::max(weights.cross_keys_values->outputs, 2 * weights.encoder.attention_width),
            element_bytes),
        target_pool_(weights.cross_keys_values->outputs, element_bytes) {}

  void reserve(int source_entries, int target_entries) override {
    source_pool_.reserve(stream_, source_entries);
    target_pool_.reserve(stream_, target_entries);
  }

  void encode(Rows rows) override {
    const StackWeights& stack = weights_.encoder;
    embed(stack, rows);
    // Until the decoder's keys and values are known, their entries hold each encoder layer's.
    const CacheView cache = source_pool_.at(0);
    for (const LayerWeights& layer : stack.layers) {
      self_attention(stack, layer.self_attention, rows, cache, Span::kSource);
      feed_forward(stack, layer, rows);
    }
    const Matrix& cross = *weights_.cross_keys_values;
    float* projected = wide(rows, cross.outputs);
    stream_.linear({&cross, state_.get(), rows.count, projected,
                    stack.final_norm ? &*stack.final_norm : nullptr, Activation::kNone,
                    Write::kStore, Reader::kAttention});
    stream_.cache({rows, projected, cross.outputs, cross.outputs, cache});
  }

  void step(Rows rows, const StepOutputs& outputs) override {
    const StackWeights& stack = weights_.decoder;
    // Writes the keys if they are of this type, and says whether anything is left to do.
    const auto finishes = [&](KeyType type, const NormWeights* norm) {
      if (type != weights_.key) return false;
      if (outputs.keys && norm) {
        stream_.normalize(*norm, state_.get(), rows.count, outputs.keys);
      } else if (outputs.keys) {
        stream_.copy(outputs.keys, state_.get(), sizeof(float) * rows.count * stack.width);
      }
      return !outputs.logits;
    };

    embed(stack, rows);
    for (size_t i = 0; i < stack.layers.size(); ++i) {
      const LayerWeights& layer = stack.layers[i];
      const bool last = i + 1 == stack.layers.size();
      const size_t offset = 2 * i * stack.attention_width;
      self_attention(stack, layer.self_attention, rows, target_pool_.at(offset), Span::kHistory);
      cross_attention(layer.cross_attention, rows, source_pool_.at(offset),
                      last ? outputs : StepOutputs{});
      if (last && finishes(KeyType::kFeedForwardInput, before(stack, layer.feed_forward_norm)))
        return;
      feed_forward(stack, layer, rows);
    }
    if (finishes(KeyType::kLayerOutput, nullptr)) return;
    if (stack.final_norm) normalize(*stack.final_norm, rows);
    finishes(KeyType::kFinal, nullptr);
  }

  void logits(Rows rows, int first, float* output) override {
    const float* states = state_.get() + size_t(first) * weights_.decoder.width;
    stream_.linear({weights_.output.get(), states, rows.count, output});
  }

  const float* final_states() const override { return state_.get(); }

 private:
  static const NormWeights* before(const StackWeights& stack, const NormWeights& norm) {
    return stack.pre_norm ? &norm : nullptr;
  }

  float* wide(Rows rows, int width) { return wide_.reserve(stream_, size_t(rows.count) * width); }

  void normalize(const NormWeights& norm, Rows rows) {
    stream_.normalize(norm, state_.get(), rows.count, state_.get());
  }

  void embed(const StackWeights& stack, Rows rows) {
    float* state = state_.reserve(stream_, size_t(rows.count) * stack.width);
    context_.reserve(stream_, size_t(rows.count) * stack.attention_width);
    stream_.embed({rows, stack.embeddings.data, stack.embeddings.rows, stack.width,
                   weights_.unknown, stack.embedding_scale, stack.positions.data, state});
    if (stack.embedding_norm) normalize(*stack.embedding_norm, rows);
  }

  // Opens a block: a projection of the state.
  float* project(const StackWeights& stack, const NormWeights& norm, const Matrix& matrix,
                 Rows rows, Reader reader, Activation activation = Activation::kNone,
                 Write write = Write::kStore) {
    float* output = wide(rows, matrix.outputs);
    stream_.linear({&matrix, state_.get(), rows.count, output, before(stack, norm), activation,
                    write, reader});
    return output;
  }

  // Closes a block: its output joins the state.
  void add(const StackWeights& stack, const NormWeights& norm, const Matrix& matrix,
           const float* input, Rows rows) {
    const LinearOp op{&matrix,           input,      rows.count, state_.get(), nullptr,
                      Activation::kNone, Write::kAdd};
    stack.pre_norm ? stream_.linear(op) : stream_.add_and_normalize(op, norm);
  }

  void self_attention(const StackWeights& stack, const AttentionWeights& block, Rows rows,
                      CacheView cache, Span span) {
    const int width = stack.attention_width;
    // Each row is a query, a key and a value.
    const float* projected = project(stack, block.norm, *block.input, rows, Reader::kAttention);
    stream_.cache_and_attend(
        {rows, projected + width, 3 * width, 2 * width, cache},
        {rows, projected, 3 * width, stack.heads, width / stack.heads, cache, span, context_.get(),
         stack.relative_bias.data, (stack.relative_bias.columns - 1) / 2});
    add(stack, block.norm, *block.output, context_.get(), rows);
  }

  void cross_attention(const AttentionWeights& block, Rows rows, CacheView cache,
                       const StepOutputs& outputs) {
    const StackWeights& stack = weights_.decoder;
    const int width = stack.attention_width;
    const float* queries = project(stack, block.norm, *block.input, rows, Reader::kAttention);
    stream_.attend({rows, queries, width, stack.heads, width / stack.heads, cache, Span::kSource,
                    context_.get(), nullptr, 0, outputs.attention, outputs.attention_stride});
    add(stack, block.norm, *block.output, context_.get(), rows);
  }

  void feed_forward(const StackWeights& stack, const LayerWeights& layer, Rows rows) {
    const NormWeights& norm = layer.feed_forward_norm;
    const Reader reader = layer.gate ? Reader::kAnyone : Reader::kNextLinear;
    const float* inner = project(stack, norm, *layer.inner, rows, reader, stack.activation);
    if (layer.gate) {
      project(stack, norm, *layer.gate, rows, Reader::kNextLinear, Activation::kNone,
              Write::kMultiply);
    }
    add(stack, norm, *layer.outer, inner, rows);
  }

  const TransformerWeights& weights_;
  Stream& stream_;
  CachePool source_pool_, target_pool_;
  Scratch<float> state_, context_, wide_;
};

class Transformer : public Model {
 public:
  Transformer(const TransformerSpec& spec, const Device& device)
      : weights_(spec, device), element_bytes_(device.cache_element_bytes()) {}

  ModelShape shape() const override {
    const auto longest = [](const StackWeights& stack) {
      return stack.positions.data ? stack.positions.rows : INT_MAX;
    };
    return {weights_.encoder.embeddings.rows, weights_.output->outputs, weights_.decoder.width,
            longest(weights_.encoder), longest(weights_.decoder)};
  }

  std::unique_ptr<Decoder> open(Stream& stream) const override {
    return std::make_unique<TransformerDecoder>(weights_, element_bytes_, stream);
  }

 private:
  TransformerWeights weights_;
  size_t element_bytes_;
};

}  // namespace

std::shared_ptr<Model> make_transformer(const TransformerSpec& spec, const Device& device) {
  return std::make_shared<Transformer>(spec, device);
}

}  // namespace knnmt
