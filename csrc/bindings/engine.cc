// Requests in, jobs out.
#include "search/engine.h"

#include <unistd.h>

#include <numeric>

#include "bindings/callbacks.h"
#include "cpu/screen.h"
#include "retrieval/memory.h"

namespace knnmt {
namespace {

using namespace std::chrono_literals;

// A request with the Python objects that it points into.
struct OwnedRequest {
  Request request;
  py::object owners;
};

// Workers never touch Python's reference counts, so dropping a job waits until they let go of it.
class JobHandle {
 public:
  explicit JobHandle(const OwnedRequest& owned)
      : job(std::make_shared<Job>(owned.request)), owners_(owned.owners) {}

  ~JobHandle() {
    if (job->done() || process_ != getpid()) return;
    job->cancel();
    const auto wait = [job = job] {
      while (!job->wait(1s)) {
      }
    };
    wait_for_engine(wait, owners_);
  }

  // Waits, but not so long at a time that Ctrl-C goes unheard.
  Job& finished() const {
    while (!job->done()) {
      if (PyErr_CheckSignals()) throw py::error_already_set();
      const ReleasedGil release;
      job->wait(50ms);
    }
    if (job->error) std::rethrow_exception(job->error);
    if (job->cancelled()) {
      py::set_error(py::module_::import("concurrent.futures").attr("CancelledError"), "");
      throw py::error_already_set();
    }
    return *job;
  }

  const std::shared_ptr<Job> job;

 private:
  py::object owners_;
  pid_t process_ = getpid();
};

// A forked child has none of the engine's threads, so it must not wait for them.
struct StopEngine {
  py::object owners;
  pid_t process = getpid();

  void operator()(Engine* engine) const {
    if (process == getpid()) wait_for_engine([engine] { delete engine; }, owners);
  }
};

OwnedRequest make_request(std::vector<int32_t> source, const SearchRules& rules, py::object memory,
                          const MixingRule* rule, py::object owner) {
  OwnedRequest owned{{}, py::make_tuple(memory, owner)};
  owned.request.source = std::move(source);
  owned.request.rules = rules;
  owned.request.memory = memory.cast<const Memory*>();
  if (rule) owned.request.rule = *rule;
  return owned;
}

// The best `count` as (tokens, score, each token's score). The rest never become Python objects.
py::list best_outputs(const JobHandle& handle, size_t count, double length_penalty) {
  std::vector<std::pair<double, const Output*>> ranked;
  for (const Output& output : handle.finished().outputs)
    ranked.emplace_back(output.scores.back() / std::pow(output.tokens.size(), length_penalty),
                        &output);
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& each) { return each.first; });
  ranked.resize(std::min(count, ranked.size()));
  py::list best;
  for (const auto& [score, output] : ranked) {
    std::vector<double> steps(output->scores.begin(), output->scores.end());
    std::adjacent_difference(steps.begin(), steps.end(), steps.begin());
    best.append(py::make_tuple(output->tokens, score, steps));
  }
  return best;
}

py::dict trace_of(const JobHandle& handle) {
  const Job& job = handle.finished();
  const Trace& trace = job.trace;
  const py::ssize_t rows = job.request.target.size();
  py::dict arrays;
  const auto put = [&](const char* name, const auto& values, py::ssize_t count) {
    if (!values.empty()) arrays[name] = to_array(values, count);
  };
  put("keys", trace.keys, rows);
  put("attention", trace.attention, rows);
  put("model_log_probs", trace.model_log_probs, 0);
  put("log_probs", trace.log_probs, 0);
  put("knn_weight", trace.knn_weight, 0);
  put("knn_probs", trace.knn_probs, 0);
  put("features", trace.features, rows);
  put("distances", trace.distances, rows);
  put("tokens", trace.tokens, rows);
  put("entries", trace.entries, rows);
  put("neighbor_weights", trace.neighbor_weights, rows);
  return arrays;
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<SearchRules>(module, "SearchRules")
      .def(py::init<>())
      .def_readwrite("beam", &SearchRules::beam)
      .def_readwrite("min_length", &SearchRules::min_length)
      .def_readwrite("max_length", &SearchRules::max_length)
      .def_readwrite("no_repeat_ngram", &SearchRules::no_repeat_ngram)
      .def_readwrite("start", &SearchRules::start)
      .def_readwrite("eos", &SearchRules::eos)
      .def_readwrite("unk", &SearchRules::unk)
      .def_readwrite("unk_penalty", &SearchRules::unk_penalty)
      .def_readwrite("temperature", &SearchRules::temperature)
      .def_readwrite("free_eos", &SearchRules::free_eos)
      .def_readwrite("sampling", &SearchRules::sampling)
      .def_readwrite("top_k", &SearchRules::top_k)
      .def_readwrite("top_p", &SearchRules::top_p)
      .def_readwrite("seed", &SearchRules::seed)
      .def_readwrite("groups", &SearchRules::groups)
      .def_readwrite("group_penalty", &SearchRules::group_penalty)
      .def_readwrite("sibling_penalty", &SearchRules::sibling_penalty)
      .def_readwrite("prune_margin", &SearchRules::prune_margin);

  py::class_<OwnedRequest>(module, "Request")
      .def(py::init(&make_request))
      .def("constrain",
           [](OwnedRequest& owned, std::vector<int32_t> prefix, std::vector<int32_t> banned) {
             owned.request.prefix = std::move(prefix);
             owned.request.banned = std::move(banned);
           })
      .def("screen",
           [](OwnedRequest& owned, py::object screen) {
             owned.request.screen = screen.cast<const Screen*>();
             owned.owners = py::make_tuple(owned.owners, screen);
           })
      .def("mix_with",
           [](OwnedRequest& owned, py::object mixer) {
             owned.request.mixer = mixer.cast<const Mixer*>();
             owned.owners = py::make_tuple(owned.owners, mixer);
           })
      .def("force",
           [](OwnedRequest& owned, std::vector<int32_t> target, std::vector<int32_t> excluded_pairs,
              bool keys, bool scores, bool attention) {
             if (target.empty())
               throw std::invalid_argument("expected a target of at least one token");
             Request& request = owned.request;
             request.target = std::move(target);
             request.excluded_pairs = std::move(excluded_pairs);
             std::ranges::sort(request.excluded_pairs);
             request.wants_keys = keys;
             request.wants_scores = scores;
             request.wants_attention = attention;
           });

  py::class_<JobHandle>(module, "Job")
      .def("done", [](const JobHandle& handle) { return handle.job->done(); })
      .def("cancel", [](const JobHandle& handle) { handle.job->cancel(); })
      .def("best_outputs", best_outputs)
      .def("trace", trace_of)
      .def("decoder_rows", [](const JobHandle& handle) { return handle.finished().decoder_rows; });

  py::class_<Engine, std::unique_ptr<Engine, StopEngine>>(module, "Engine")
      .def(py::init([](py::object device, py::object model, py::object model_arrays) {
        return std::unique_ptr<Engine, StopEngine>(
            new Engine(device.cast<const Device&>(), model.cast<const Model&>()),
            {py::make_tuple(device, model, model_arrays)});
      }))
      .def("submit", [](Engine& engine, const std::vector<const OwnedRequest*>& requests) {
        std::vector<std::unique_ptr<JobHandle>> handles;
        Jobs jobs;
        for (const OwnedRequest* request : requests) {
          handles.push_back(std::make_unique<JobHandle>(*request));
          jobs.push_back(handles.back()->job);
        }
        engine.submit(jobs);
        return handles;
      });
}

}  // namespace knnmt
