// Devices, and models from the dataclasses of knnmt/models/spec.py.
#include <map>

#include "bindings/bindings.h"
#include "cpu/device.h"
#include "cpu/kernels.h"
#include "cpu/screen.h"
#include "model/transformer.h"

namespace knnmt {
namespace {

template <class T>
T named(const std::map<std::string, T>& choices, const std::string& name, const char* what) {
  const auto found = choices.find(name);
  if (found == choices.end())
    throw std::invalid_argument("unknown " + std::string(what) + " \"" + name + "\"");
  return found->second;
}

cpu::Precision cpu_precision(const std::string& name) {
  return named<cpu::Precision>(
      {{"float32", cpu::Precision::kFloat32}, {"int8", cpu::Precision::kInt8}}, name, "precision");
}

class SpecReader {
 public:
  // Strided or unaligned arrays are copied; all are kept in `arrays`.
  py::list arrays;

  StackSpec stack(py::handle spec) {
    StackSpec stack{.embeddings = table(spec.attr("embeddings")),
                    .positions = table(spec.attr("positions")),
                    .relative_bias = table(spec.attr("relative_bias")),
                    .embedding_scale = spec.attr("embedding_scale").cast<float>(),
                    .embedding_norm = optional(spec.attr("embedding_norm"), &SpecReader::norm),
                    .final_norm = optional(spec.attr("final_norm"), &SpecReader::norm),
                    .layers = {},
                    .heads = spec.attr("heads").cast<int>(),
                    .activation = named<Activation>({{"relu", Activation::kRelu},
                                                     {"gelu", Activation::kGelu},
                                                     {"gelu_tanh", Activation::kGeluTanh},
                                                     {"silu", Activation::kSilu}},
                                                    py::str(spec.attr("activation")), "activation"),
                    .pre_norm = spec.attr("pre_norm").cast<bool>()};
    for (const py::handle layer : spec.attr("layers")) {
      const py::object block = layer.attr("feed_forward");
      stack.layers.push_back({attention(layer.attr("self_attention")),
                              optional(layer.attr("cross_attention"), &SpecReader::attention),
                              norm(block.attr("norm")), linear(block.attr("inner")),
                              linear(block.attr("outer")),
                              optional(block.attr("gate"), &SpecReader::linear)});
    }
    return stack;
  }

  LinearView linear(py::handle spec) {
    const TableView weight = table(spec.attr("weight"));
    return {weight.data, vector(spec.attr("bias"), weight.rows), weight.rows, weight.columns};
  }

 private:
  template <class T>
  std::optional<T> optional(py::handle spec, T (SpecReader::*read)(py::handle)) {
    return spec.is_none() ? std::nullopt : std::optional((this->*read)(spec));
  }

  py::object keep(py::handle value) {
    const py::object array =
        py::module_::import("numpy").attr("require")(value, "float32", py::make_tuple("C", "A"));
    arrays.append(array);
    return array;
  }

  const float* vector(py::handle value, int size) {
    return value.is_none() ? nullptr : borrow<float>(keep(value), "a bias or gain", {size}).data();
  }

  TableView table(py::handle value) {
    if (value.is_none()) return {};
    const auto array = borrow<float>(keep(value), "weights", {-1, -1});
    if (array.size() == 0) throw std::invalid_argument("expected weights, got an empty array");
    return {array.data(), int(array.shape(0)), int(array.shape(1))};
  }

  NormWeights norm(py::handle spec) {
    const int width = py::len(spec.attr("gain"));
    return {vector(spec.attr("gain"), width), vector(spec.attr("bias"), width), width,
            spec.attr("epsilon").cast<float>(), spec.attr("centered").cast<bool>()};
  }

  AttentionSpec attention(py::handle spec) {
    return {norm(spec.attr("norm")), linear(spec.attr("query")), linear(spec.attr("key")),
            linear(spec.attr("value")), linear(spec.attr("output"))};
  }
};

py::tuple load_transformer(const Device& device, py::handle spec, int unknown,
                           const std::string& key) {
  SpecReader read;
  const TransformerSpec native{read.stack(spec.attr("encoder")), read.stack(spec.attr("decoder")),
                               read.linear(spec.attr("output")), unknown,
                               named<KeyType>({{"ffn_input", KeyType::kFeedForwardInput},
                                               {"layer_output", KeyType::kLayerOutput},
                                               {"final", KeyType::kFinal}},
                                              key, "key type")};
  std::shared_ptr<Model> model;
  {
    const ReleasedGil release;
    model = make_transformer(native, device);
  }
  return py::make_tuple(model, read.arrays);
}

}  // namespace

void bind_model(py::module_& module) {
  py::class_<Device>(module, "Device");
  py::class_<Model, std::shared_ptr<Model>>(module, "Model");

  module.def("cpu_device", [](const std::string& precision, int threads) {
    return cpu::make_device(cpu_precision(precision), threads);
  });
  // The product alone, for the kernels' tests and for measuring their peak.
  py::class_<cpu::PackedMatrix>(module, "PackedMatrix")
      .def(py::init([](py::handle linear, const std::string& precision, bool rectified) {
        SpecReader read;
        const LinearView view = read.linear(linear);
        return cpu::PackedMatrix({&view, 1}, cpu_precision(precision),
                                 rectified ? Inputs::kRectified : Inputs::kAny);
      }))
      .def("multiply", [](const cpu::PackedMatrix& matrix, py::handle rows) {
        const auto input = borrow<float>(rows, "rows", {-1, matrix.inputs});
        const int count = input.shape(0);
        Array<float> output({count, matrix.outputs});
        if (count) cpu::linear({&matrix, input.data(), count, output.mutable_data()});
        return output;
      });
  module.def("instruction_set", [] { return cpu::kernels().name; });
  module.def("instruction_sets", [] {
    const char* names[3];
    return std::vector<std::string>(names, names + cpu::supported_instruction_sets(names));
  });
  module.def("transformer", load_transformer, "The model, and the arrays that it borrows.");
  py::class_<Screen>(module, "Screen");
  module.def("screen", [](py::handle down, py::handle up, py::handle output,
                          std::vector<float> margins, int most_tokens, bool counts_rest) {
    SpecReader read;
    return std::make_unique<Screen>(read.linear(down), read.linear(up), read.linear(output),
                                    Screen::Settings{margins, most_tokens, counts_rest});
  });
  module.def("ensemble", make_ensemble);
}

}  // namespace knnmt
