// knnmt._cuda: the CUDA back end. It is a module of its own, so the CPU's never loads CUDA.
#include "bindings/bindings.h"
#include "bindings/segment.h"
#include "cuda/device.h"

namespace knnmt::cuda {
namespace {

using Unlocked = ReleasedGil;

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

void project(const DeviceEntries& entries, const PackedMatrix& projection,
             const py::function& take) {
  if (!entries.has_keys || projection.inputs != entries.view.width)
    throw std::invalid_argument("expected keys that this projection fits");
  entries.project(projection, [&](int rows, uintptr_t address) { take(rows, address); });
}

Buffer upload_ids(py::handle value, const char* name, py::ssize_t size) {
  const auto ids = borrow<int32_t>(value, name, {size});
  return size ? to_device(ids.data(), ids.nbytes()) : nullptr;
}

// Each is a knnmt.store.gpu_index._Placed.
DeviceShard read_shard(py::handle placed, int width) {
  DeviceShard shard;
  shard.size = placed.attr("size").cast<int64_t>();
  if (const py::object tokens = placed.attr("replaced_tokens"); !tokens.is_none())
    shard.replaced_tokens = upload_ids(tokens, "replaced tokens", shard.size);
  shard.reach = placed.attr("reach").cast<float>();
  shard.host = placed.attr("host").cast<const Memory*>();
  if (shard.host) return shard;
  const py::object copy = placed.attr("copy"), index = placed.attr("index");
  shard.entries = copy.attr("entries").cast<const DeviceEntries*>();
  shard.matrix = copy.attr("matrix").cast<const PackedMatrix*>();
  shard.candidates = copy.attr("candidates").cast<int>();
  shard.centroids = copy.attr("centroids").cast<const PackedMatrix*>();
  shard.probes = placed.attr("probes").cast<int>();
  if (!index.is_none()) shard.index = index.cast<FaissIndex>();
  shard.removed_count = py::len(placed.attr("removed"));
  shard.removed = upload_ids(placed.attr("removed"), "removed pairs", shard.removed_count);
  if (shard.entries->view.width != width || (shard.matrix && shard.matrix->inputs != width))
    throw std::invalid_argument("expected keys of one width");
  return shard;
}

std::unique_ptr<Memory> read_memory(const py::list& shards, int width, int threads) {
  std::vector<DeviceShard> native;
  for (const py::handle each : shards) native.push_back(read_shard(each, width));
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
  module.def("allocate", [](size_t bytes) {  // for tests to fill the card with
    return py::capsule(new Buffer(allocate(bytes)),
                       [](void* held) { delete static_cast<Buffer*>(held); });
  });

  py::class_<PackedMatrix>(module, "Matrix", py::module_local()).def(py::init(&upload_matrix));
  py::class_<DeviceEntries>(module, "Entries", py::module_local())
      .def(py::init(&upload_entries))
      .def("project", project);
}

}  // namespace
}  // namespace knnmt::cuda

PYBIND11_MODULE(_cuda, module) { knnmt::cuda::bind(module); }
