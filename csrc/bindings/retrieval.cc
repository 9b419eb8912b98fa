// Finders, pagers, memories and mixing rules.
#include <future>

#include "bindings/callbacks.h"
#include "bindings/segment.h"
#include "retrieval/memory.h"
#include "retrieval/mixing.h"
#include "retrieval/pager.h"

namespace knnmt {
namespace {

// `function(keys, k, excluded pairs)` gives distances, tokens and entries, each [rows, k].
Shard remote_shard(py::object function, int64_t size, int width) {
  Shard shard{};
  shard.remote_size = size;
  shard.remote = [held = hold(function), width](const Query& query, const Neighbors& found) {
    call_python([&] {
      const py::tuple answer = py::handle(held.get())(
          Array<float>({query.rows, width}, query.keys), query.k,
          Array<int32_t>(query.excluded_pairs.size(), query.excluded_pairs.data()));
      const auto copy = [&]<class T>(int place, T* out) {
        const auto array = borrow<T>(answer[place], "neighbours", {query.rows, query.k});
        std::copy_n(array.data(), array.size(), out);
      };
      copy(0, found.distances), copy(1, found.tokens), copy(2, found.entries);
    });
  };
  return shard;
}

// Each shard is (segments, finder, removed pairs, candidates, pager or None), and may go on with
// (replaced tokens, reach). A remote one is (function, size).
std::unique_ptr<Memory> read_memory(const py::list& shards, int width) {
  std::vector<Shard> native;
  for (const py::handle each : shards) {
    const auto shard = each.cast<py::tuple>();
    if (shard.size() == 2) {
      native.push_back(remote_shard(shard[0], shard[1].cast<int64_t>(), width));
      continue;
    }
    const auto removed = borrow<int32_t>(shard[2], "removed pairs", {-1});
    native.push_back({{},
                      shard[1].cast<std::shared_ptr<Finder>>(),
                      {removed.data(), size_t(removed.size())},
                      shard[3].cast<int>(),
                      {},
                      0,
                      shard[4].cast<Pager*>()});
    for (const py::handle segment : shard[0])
      native.back().segments.push_back(read_segment(segment, width));
    if (shard.size() > 5) {
      py::ssize_t size = 0;
      for (const Segment& segment : native.back().segments) size += segment.size;
      const auto replaced = borrow<int32_t>(shard[5], "replaced tokens", {size});
      native.back().replaced_tokens = {replaced.data(), size_t(size)};
      native.back().reach = shard[6].cast<float>();
    }
  }
  return std::make_unique<HostMemory>(std::move(native), width);
}

// On a thread of its own, because a search sets its caller's OpenMP thread count.
template <class Work>
void run_apart(const Work& work) {
  const ReleasedGil release;
  std::async(std::launch::async, work).get();
}

py::tuple search(const Memory& memory, py::handle queries, int k) {
  const auto keys = borrow<float>(queries, "queries", {-1, memory.width() ? memory.width() : -1});
  if (k < 1 || k > kMaxNeighbors) throw std::invalid_argument("expected k from 1 to 1024");
  const int rows = keys.shape(0);
  Array<float> distances({rows, k});
  Array<int32_t> tokens({rows, k});
  Array<int64_t> entries({rows, k});
  const Query query{keys.data(), rows, k, {}};
  const Neighbors found{distances.mutable_data(), tokens.mutable_data(), entries.mutable_data(), k};
  if (rows) run_apart([&] { memory.search(query, found); });
  return py::make_tuple(distances, tokens, entries);
}

py::tuple search_faiss(const FaissIndex& index, const Array<float>& queries, int k) {
  const int rows = queries.shape(0);
  Array<float> distances({rows, k});
  Array<int64_t> ids({rows, k});
  run_apart([&, x = queries.data(), d = distances.mutable_data(), i = ids.mutable_data()] {
    index.search(rows, x, k, d, i);
  });
  return py::make_tuple(distances, ids);
}

MixingRule read_rule(int k, int evidence_k, float scale, float temperature, float weight,
                     py::handle hidden, py::handle output) {
  MixingRule rule{k, evidence_k, scale, temperature, weight, {}};
  if (evidence_k < 1 || !(scale > 0))
    throw std::invalid_argument("expected a positive k and scale");
  std::memcpy(rule.network.hidden,
              borrow<float>(hidden, "hidden", {kHiddenUnits, kFeatures + 1}).data(),
              sizeof rule.network.hidden);
  std::memcpy(rule.network.output,
              borrow<float>(output, "output", {kRuleOutputs, kHiddenUnits + 1}).data(),
              sizeof rule.network.output);
  return rule;
}

}  // namespace

void bind_retrieval(py::module_& module) {
  py::class_<FaissIndex>(module, "FaissIndex")
      .def(py::init([](const std::string& library, uintptr_t index, uintptr_t parameters) {
        return FaissIndex(library, reinterpret_cast<const void*>(index),
                          reinterpret_cast<const void*>(parameters));
      }))
      .def("search", search_faiss);

  py::class_<Finder, std::shared_ptr<Finder>>(module, "Finder");
  module.def("flat_finder", [](py::handle value) {
    const auto points = borrow<float>(value, "points", {-1, -1});
    return make_flat_finder(points.data(), points.shape(0), points.shape(1));
  });
  module.def("faiss_finder", make_faiss_finder);
  module.def("list_finder", [](const FaissIndex& index, py::handle weight, py::handle bias,
                               py::handle centroid_values, int probes) {
    const auto matrix = borrow<float>(weight, "a projection", {-1, -1});
    const int outputs = matrix.shape(0), inputs = matrix.shape(1);
    const auto centroids = borrow<float>(centroid_values, "centroids", {-1, outputs});
    return make_list_finder(
        index, {matrix.data(), borrow<float>(bias, "a bias", {outputs}).data(), outputs, inputs},
        centroids.data(), centroids.shape(0), probes);
  });

  py::class_<Pager>(module, "Pager").def(py::init([](const py::list& arrays, size_t most_whole) {
    std::vector<std::span<const char>> columns;
    for (const py::handle each : arrays) {
      const auto array = each.cast<py::array>();
      columns.emplace_back(static_cast<const char*>(array.data()), array.nbytes());
    }
    return std::make_unique<Pager>(columns, most_whole);
  }));

  py::class_<Memory>(module, "Memory")
      .def(py::init(&read_memory), py::keep_alive<1, 2>())
      .def("search", search);

  py::class_<MixingRule>(module, "MixingRule").def(py::init(&read_rule));
  module.attr("FEATURES") = kFeatures;
  module.attr("HIDDEN_UNITS") = kHiddenUnits;
  module.attr("LOG_PROB_FLOOR") = kLogProbFloor;
  module.attr("SHARPEST") = kSharpest;
}

}  // namespace knnmt
