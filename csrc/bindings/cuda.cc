// knnmt._cuda: the CUDA back end. It is a module of its own, so the CPU's never loads CUDA.
#include "bindings/bindings.h"
#include "bindings/segment.h"
#include "cuda/device.h"

namespace knnmt::cuda {
namespace {

using Unlocked = py::gil_scoped_release;

std::unique_ptr<DeviceEntries> upload_entries(const py::tuple& segments, int width) {
  std::vector<Segment> own;
  for (const py::handle segment : segments) own.push_back(read_segment(segment, width));
  const Unlocked unlocked;
  return std::make_unique<DeviceEntries>(std::move(own), width);
}

std::unique_ptr<PackedMatrix> upload_matrix(py::handle weight, py::handle bias) {
  const auto values = borrow<float>(weight, "weights", {-1, -1});
  const int outputs = values.shape(0), inputs = values.shape(1);
  const LinearView view{values.data(), borrow<float>(bias, "a bias", {outputs}).data(), outputs,
                        inputs};
  const Unlocked unlocked;
  return std::make_unique<PackedMatrix>(std::span(&view, 1), Precision::kBFloat16);
}

Array<float> project(const DeviceEntries& entries, const PackedMatrix& projection, int64_t first,
                     int count) {
  if (!entries.has_keys || projection.inputs != entries.view.width || first < 0 || count < 1 ||
      first + count > entries.size)
    throw std::invalid_argument("expected keys that this projection fits");
  Array<float> projected({count, projection.outputs});
  float* output = projected.mutable_data();
  {
    const Unlocked unlocked;
    entries.project(projection, first, count, output);
  }
  return projected;
}

// Each shard is (host memory, size) or (entries, matrix, index, removed pairs, candidates),
// followed by whatever must be kept alive for it.
std::unique_ptr<Memory> read_memory(const py::list& shards, int width, int threads) {
  std::vector<DeviceShard> native;
  for (const py::handle each : shards) {
    const auto parts = each.cast<py::tuple>();
    DeviceShard& shard = native.emplace_back();
    if (py::isinstance<Memory>(parts[0])) {
      shard.host = parts[0].cast<const Memory*>();
      shard.size = parts[1].cast<int64_t>();
      continue;
    }
    shard.entries = parts[0].cast<const DeviceEntries*>();
    shard.size = shard.entries->size;
    shard.matrix = parts[1].cast<const PackedMatrix*>();
    if (!parts[2].is_none()) shard.index = parts[2].cast<FaissIndex>();
    const auto removed = borrow<int32_t>(parts[3], "removed pairs", {-1});
    shard.removed_count = removed.size();
    if (removed.size()) shard.removed = to_device(removed.data(), removed.nbytes());
    shard.candidates = parts[4].cast<int>();
    if (shard.entries->view.width != width || (shard.matrix && shard.matrix->inputs != width))
      throw std::invalid_argument("expected keys of one width");
  }
  return std::make_unique<DeviceMemory>(std::move(native), width, threads);
}

py::dict read_counters() {
  using namespace py::literals;
  return py::dict("launches"_a = counters.launches.load(),
                  "graph_launches"_a = counters.graph_launches.load(),
                  "graphs_made"_a = counters.graphs_made.load(), "waits"_a = counters.waits.load(),
                  "faiss_searches"_a = counters.faiss_searches.load(),
                  "host_searches"_a = counters.host_searches.load());
}

void bind(py::module_& module) {
  py::module_::import("knnmt._core");  // for its types, and its translation of DeviceError
  module.def("inspect_gpu", [] {
    const GpuFacts facts = inspect_gpu();
    return py::make_tuple(facts.name, facts.free_bytes, facts.total_bytes);
  });
  module.def("load_cublas", [](const std::vector<std::string>& paths) { cublas(paths); });
  module.def("device", [](bool bfloat16, int rows) {
    return make_device(bfloat16 ? Precision::kBFloat16 : Precision::kFloat32, rows);
  });
  module.def("mix", [](const DenseOp& op, int gpu, uintptr_t stream) {
    const OnGpu on_gpu(gpu);
    start(mix(op), reinterpret_cast<cudaStream_t>(stream));
  });
  module.def("faiss_stream", [] { return reinterpret_cast<uintptr_t>(faiss_stream()); });
  module.def("memory", read_memory, py::keep_alive<0, 1>());
  module.def("counters", read_counters);

  py::class_<PackedMatrix>(module, "Matrix", py::module_local()).def(py::init(&upload_matrix));
  py::class_<DeviceEntries>(module, "Entries", py::module_local())
      .def(py::init(&upload_entries))
      .def("project", project);
}

}  // namespace
}  // namespace knnmt::cuda

PYBIND11_MODULE(_cuda, module) { knnmt::cuda::bind(module); }
