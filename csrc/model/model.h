// A translation model as the search sees it: encode, step, and logits.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace knnmt {

struct StepOutputs {
  float* keys = nullptr;       // [rows, key_width]
  float* attention = nullptr;  // [rows, attention_stride]: the last layer's, over the source
  int attention_stride = 0;
  bool logits = true;  // false lets the model stop as soon as it has the keys
};

// One stream's caches and working memory for a model.
class Decoder {
 public:
  virtual ~Decoder() = default;

  // Makes entries below these bounds usable, keeping what they hold.
  virtual void reserve(int source_entries, int target_entries) = 0;
  // Fills the source entries of whole sentences.
  virtual void encode(Rows rows) = 0;
  // A row's history may include other rows of the same call, which is how targets are forced.
  virtual void step(Rows rows, const StepOutputs& outputs) = 0;
  // Logits [rows, vocabulary] of some of the last step's rows, of which `first` is the first.
  virtual void logits(Rows rows, int first, float* output) = 0;
  // The last step's inputs to the output layer [rows, key_width], if the logits are linear in them.
  virtual const float* final_states() const { return nullptr; }
};

struct ModelShape {
  int source_vocabulary, vocabulary, key_width;
  int source_positions, target_positions;  // the longest sequences that it can take
};

class Model {
 public:
  virtual ~Model() = default;
  virtual ModelShape shape() const = 0;
  // What suits this model, given what suits the device.
  virtual BatchLimits limits(BatchLimits device) const { return device; }
  virtual std::unique_ptr<Decoder> open(Stream& stream) const = 0;
};

// Averages the members' probabilities and attention. Keys are the first member's.
std::shared_ptr<Model> make_ensemble(std::vector<std::shared_ptr<Model>> members);

}  // namespace knnmt
