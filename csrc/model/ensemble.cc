#include <algorithm>

#include "model/model.h"

namespace knnmt {
namespace {

class EnsembleDecoder : public Decoder {
 public:
  EnsembleDecoder(const std::vector<std::shared_ptr<Model>>& members, Stream& stream)
      : stream_(stream), vocabulary_(members[0]->shape().vocabulary) {
    for (const auto& member : members) members_.push_back(member->open(stream));
  }

  void reserve(int source_entries, int target_entries) override {
    for (auto& member : members_) member->reserve(source_entries, target_entries);
  }

  void encode(Rows rows) override {
    for (auto& member : members_) member->encode(rows);
  }

  void step(Rows rows, const StepOutputs& outputs) override {
    const size_t size = outputs.attention ? size_t(rows.count) * outputs.attention_stride : 0;
    std::vector<float> mean(size);
    StepOutputs wanted = outputs;
    for (auto& member : members_) {
      if (wanted.keys || wanted.attention || wanted.logits) member->step(rows, wanted);
      wanted.keys = nullptr;
      const auto attention = download(stream_, outputs.attention, size);
      for (size_t i = 0; i < size; ++i) mean[i] += attention[i] / members_.size();
    }
    if (size) stream_.upload(outputs.attention, mean.data(), size * sizeof(float));
  }

  void logits(Rows rows, int first, float* output) override {
    float* own = logits_.reserve(stream_, size_t(rows.count) * vocabulary_);
    const int count = members_.size();
    for (int i = 0; i < count; ++i) {
      members_[i]->logits(rows, first, own);
      stream_.average({rows, own, vocabulary_, i, count, output});
    }
  }

 private:
  Stream& stream_;
  int vocabulary_;
  std::vector<std::unique_ptr<Decoder>> members_;
  Scratch<float> logits_;
};

class Ensemble : public Model {
 public:
  explicit Ensemble(std::vector<std::shared_ptr<Model>> members)
      : members_(std::move(members)), shape_(members_.at(0)->shape()) {
    for (const auto& member : members_) {
      const ModelShape own = member->shape();
      if (own.vocabulary != shape_.vocabulary || own.source_vocabulary != shape_.source_vocabulary)
        throw std::invalid_argument("the models of an ensemble must share their vocabularies");
      shape_.source_positions = std::min(shape_.source_positions, own.source_positions);
      shape_.target_positions = std::min(shape_.target_positions, own.target_positions);
    }
  }

  ModelShape shape() const override { return shape_; }

  std::unique_ptr<Decoder> open(Stream& stream) const override {
    return std::make_unique<EnsembleDecoder>(members_, stream);
  }

 private:
  std::vector<std::shared_ptr<Model>> members_;
  ModelShape shape_;
};

}  // namespace

std::shared_ptr<Model> make_ensemble(std::vector<std::shared_ptr<Model>> members) {
  if (members.size() == 1) return members[0];
  return std::make_shared<Ensemble>(std::move(members));
}

}  // namespace knnmt
