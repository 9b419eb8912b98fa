// The dense form on DLPack arrays.
#include <algorithm>
#include <climits>

#include "bindings/bindings.h"
#include "cpu/distribution.h"
#include "retrieval/dense.h"

namespace knnmt {
namespace {

// DLPack's DLTensor, and the head of its DLManagedTensorVersioned.
struct Tensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct VersionedTensor {
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
  Tensor tensor;
};

constexpr uint8_t kInteger = 0, kFloat = 2, kBFloat = 4;
constexpr uint64_t kReadOnly = 1;

void require(bool holds, const std::string& name, const char* expectation) {
  if (!holds) throw std::invalid_argument("expected " + name + " " + expectation);
}

// The capsule is only borrowed, so its own destructor releases the array.
const Tensor& unwrap(const py::capsule& capsule, const char* name, bool written = false) {
  if (capsule.name() != std::string("dltensor_versioned")) return *capsule.get_pointer<Tensor>();
  const auto& versioned = *capsule.get_pointer<VersionedTensor>();
  require(versioned.major == 1, name, "in version 1 of DLPack");
  require(!written || !(versioned.flags & kReadOnly), name, "to be writable");
  return versioned.tensor;
}

ArrayView view(const Tensor& tensor, const char* name, bool integers) {
  const auto is = [&](int code, int bits) { return tensor.code == code && tensor.bits == bits; };
  ArrayView array{static_cast<char*>(tensor.data) + tensor.byte_offset};
  if (integers) {
    require(is(kInteger, 32) || is(kInteger, 64), name, "as int32 or int64");
    array.type = tensor.bits == 32 ? Number::kInt32 : Number::kInt64;
  } else if (!is(kFloat, 32)) {
    require(is(kFloat, 16) || is(kBFloat, 16), name, "as float32, float16 or bfloat16");
    array.type = tensor.code == kFloat ? Number::kFloat16 : Number::kBFloat16;
  }
  require(uintptr_t(array.data) % (tensor.bits / 8) == 0, name, "aligned to its element size");
  const int64_t columns = tensor.ndim == 2 ? tensor.shape[1] : 1;
  array.row_stride = tensor.strides ? tensor.strides[0] : columns;
  array.column_stride = tensor.strides && columns > 1 ? tensor.strides[1] : 1;
  return array;
}

// knnmt/ops.py has checked shapes and devices.
DenseOp make_op(const py::capsule& logits, const py::capsule& distances, const py::capsule& tokens,
                const std::optional<py::capsule>& weights, const py::capsule& output,
                float temperature, float weight, bool normalized) {
  const Tensor &scores = unwrap(logits, "logits"), &ids = unwrap(tokens, "tokens");
  require(scores.shape[0] < INT_MAX && scores.shape[1] < INT_MAX / 2, "logits",
          "of a smaller size");
  const DenseOp op{view(scores, "logits", false),
                   view(unwrap(output, "out", true), "out", false),
                   view(unwrap(distances, "distances"), "distances", false),
                   view(ids, "tokens", true),
                   weights ? view(unwrap(*weights, "weight"), "weight", false) : ArrayView{},
                   int(scores.shape[0]),
                   int(scores.shape[1]),
                   int(ids.shape[1]),
                   temperature,
                   weight,
                   normalized};
  require(op.output.type == Number::kFloat32, "out", "as float32");
  if (op.rows == 0) return op;
  require(op.logits.column_stride == 1, "logits", "with contiguous rows");
  require(op.output.column_stride == 1 && (op.rows == 1 || op.output.row_stride >= op.vocabulary),
          "out", "with contiguous rows that do not overlap");
  return op;
}

void mix_on_host(const DenseOp& op) {
  MixingRule rule{};
  rule.k = op.k;
  rule.temperature = op.temperature;
  std::vector<float> distances(op.k);
  std::vector<int32_t> tokens(op.k);
  for (int row = 0; row < op.rows; ++row) {
    float* output = op.output.at<float>(row);
    const auto widened = [&](const auto* logits) {
      std::transform(logits, logits + op.vocabulary, output, [](auto x) { return widen(x); });
      return output;
    };
    const float* logits = op.logits.type == Number::kFloat32 ? op.logits.at<float>(row)
                          : op.logits.type == Number::kFloat16
                              ? widened(op.logits.at<Float16>(row))
                              : widened(op.logits.at<BFloat16>(row));
    for (int i = 0; i < op.k; ++i) {
      distances[i] = op.distances.real(row, i);
      tokens[i] = op.token(row, i);
    }
    rule.weight = op.weight_of(row);
    MixingState unused;
    cpu::Distribution(logits, op.vocabulary, 1, rule, distances.data(), tokens.data(), unused,
                      op.normalized)
        .write(output);
  }
}

}  // namespace

void bind_ops(py::module_& module) {
  py::class_<DenseOp>(module, "DenseOp")
      .def(py::init(&make_op))
      .def("run_on_host", mix_on_host, py::call_guard<ReleasedGil>());
  module.attr("MAX_NEIGHBORS") = kMaxNeighbors;
}

}  // namespace knnmt
