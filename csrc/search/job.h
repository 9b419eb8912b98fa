// A request, and in time its result.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "search/beam.h"

namespace knnmt {

class Memory;
class Screen;

// A user's own mixing rule, on host memory. It turns `logits` [rows, vocabulary] into others.
using Mixer = std::function<void(int rows, const Neighbors& neighbors, float* logits)>;

struct Request {
  std::vector<int32_t> source;
  SearchRules rules;
  // The caller keeps these alive until the job is done.
  const Memory* memory = nullptr;
  const Mixer* mixer = nullptr;
  const Screen* screen = nullptr;
  MixingRule rule;

  std::vector<int32_t> prefix, banned;

  // If there is a target, it is forced and traced instead of searched for.
  std::vector<int32_t> target;
  std::vector<int32_t> excluded_pairs;  // sorted
  bool wants_keys = false, wants_scores = false, wants_attention = false;

  bool is_forced() const { return !target.empty(); }
};

struct Output {
  std::vector<int32_t> tokens;  // ends in eos
  std::vector<float> scores;    // summed up to each token
};

// Arrays with a row for each target token; knnmt/engine.py describes them.
struct Trace {
  std::vector<float> keys, attention;
  std::vector<float> model_log_probs, log_probs, knn_weight, knn_probs, features;
  std::vector<float> distances, neighbor_weights;
  std::vector<int32_t> tokens;
  std::vector<int64_t> entries;
};

class Job {
 public:
  explicit Job(Request request) : request(std::move(request)) {}

  const Request request;
  // To be read once the job is done.
  std::vector<Output> outputs;  // in the order in which they ended
  int decoder_rows = 0;
  Trace trace;
  std::exception_ptr error;

  // A running job stops at its next step. One that has not begun is done at once.
  void cancel() {
    cancelled_ = true;
    if (claim()) finish();
  }

  bool cancelled() const { return cancelled_; }
  bool done() const { return done_; }

  // Whoever claims a job must finish it.
  bool claim() { return !claimed_.exchange(true); }

  void finish(std::exception_ptr failure = nullptr) {
    const std::lock_guard lock(mutex_);
    if (done_) return;
    error = failure;
    done_ = true;
    finished_.notify_all();
  }

  bool wait(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, timeout, [&] { return done(); });
  }

 private:
  std::atomic<bool> claimed_{false}, cancelled_{false}, done_{false};
  std::mutex mutex_;
  std::condition_variable finished_;
};

using Jobs = std::vector<std::shared_ptr<Job>>;

}  // namespace knnmt
