// A model that lives in Python; knnmt/torch_adapter/driver.py is the other side. It needs a stream
// whose memory is the host's.
#include "bindings/callbacks.h"
#include "model/model.h"

namespace knnmt {
namespace {

// A row, as Python gets it. A sentence is named by its first source entry.
struct HostRow {
  int32_t token, sentence, entry;
  int32_t parent;  // the entry of the token before it, or -1
};

py::array describe(Rows rows) {
  Array<int32_t> table({rows.count, int(sizeof(HostRow) / sizeof(int32_t))});
  auto* described = reinterpret_cast<HostRow*>(table.mutable_data());
  for (const Row& row : std::span(rows.data, rows.count)) {
    const int32_t parent = row.history && row.position ? row.history[row.position - 1] : -1;
    *described++ = {row.token, row.source[0], row.entry, parent};
  }
  return table;
}

class HostDecoder : public Decoder {
 public:
  HostDecoder(Held driver, const ModelShape& shape) : driver_(driver), shape_(shape) {}

  void reserve(int, int) override {}

  void encode(Rows rows) override {
    call_python([&] { method("encode")(describe(rows)); });
  }

  void step(Rows rows, const StepOutputs& outputs) override {
    call_python([&] {
      logits_owner_.reset();
      const bool forced = !rows.data[0].beam;
      const py::tuple result =
          forced ? method("force")(describe(rows), outputs.logits, outputs.attention_stride)
                 : method("step")(describe(rows));
      const auto part = [&](int place, const char* name, int width) {
        return borrow<float>(result[place], name, {rows.count, width}).data();
      };
      const auto copy = [&](int place, const char* name, int width, float* output) {
        if (output) std::copy_n(part(place, name, width), size_t(rows.count) * width, output);
      };
      copy(0, "keys", shape_.key_width, outputs.keys);
      copy(2, "attention", outputs.attention_stride, outputs.attention);
      if (!outputs.logits) return;
      logits_ = part(1, "logits", shape_.vocabulary);
      logits_owner_ = hold(result[1]);
    });
  }

  void logits(Rows rows, int first, float* output) override {
    const size_t vocabulary = shape_.vocabulary;
    std::copy_n(logits_ + first * vocabulary, rows.count * vocabulary, output);
  }

 private:
  py::object method(const char* name) const { return py::handle(driver_.get()).attr(name); }

  Held driver_, logits_owner_;
  ModelShape shape_;
  const float* logits_ = nullptr;
};

class HostModel : public Model {
 public:
  HostModel(py::object make_driver, const ModelShape& shape)
      : make_driver_(hold(make_driver)), shape_(shape) {}

  ModelShape shape() const override { return shape_; }

  // Sentences that start at different times are stepped apart, so they should start in numbers.
  BatchLimits limits(BatchLimits device) const override {
    device.encoder_tokens = device.source_tokens / 2;
    device.refill_share = 0.125f;
    device.sweep_steps = 0;
    return device;
  }

  std::unique_ptr<Decoder> open(Stream&) const override {
    Held driver;
    call_python([&] { driver = hold(py::handle(make_driver_.get())()); });
    return std::make_unique<HostDecoder>(driver, shape_);
  }

 private:
  Held make_driver_;
  ModelShape shape_;
};

}  // namespace

void bind_host_model(py::module_& module) {
  module.def("host_model",
             [](py::object make_driver, int source_vocabulary, int vocabulary, int key_width,
                int source_positions, int target_positions) -> std::shared_ptr<Model> {
               return std::make_shared<HostModel>(
                   make_driver, ModelShape{source_vocabulary, vocabulary, key_width,
                                           source_positions, target_positions});
             });
}

}  // namespace knnmt
