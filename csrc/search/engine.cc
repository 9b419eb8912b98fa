#include "search/engine.h"

#include <string>

#include "cpu/screen.h"
#include "retrieval/memory.h"
#include "search/batch.h"
#include "search/forced.h"

namespace knnmt {
namespace {

// Past this, a kernel's pieces are too small to be worth handing over.
constexpr int kHelpersPerLane = 7;

void require(bool holds, const std::string& expectation) {
  if (!holds) throw std::invalid_argument("expected " + expectation);
}

void check(const Request& request, const ModelShape& shape) {
  const SearchRules& rules = request.rules;
  const auto within = [](int32_t id, int bound) { return id >= 0 && id < bound; };
  require(!request.source.empty(), "a source of at least one token");
  require(request.source.size() <= size_t(shape.source_positions),
          "a source of at most " + std::to_string(shape.source_positions) + " tokens");
  for (const int32_t id : request.source) {
    if (!within(id, shape.source_vocabulary))
      require(false, "source ids below " + std::to_string(shape.source_vocabulary) + ", got " +
                         std::to_string(id));
  }
  for (const auto* ids : {&request.target, &request.prefix})
    require(std::ranges::all_of(*ids, [](int32_t id) { return id >= 0; }), "no negative token id");
  for (const int32_t id : {rules.start, rules.eos, rules.unk})
    require(within(id, shape.vocabulary), "start, eos and unk inside the vocabulary");
  const size_t steps = request.is_forced() ? request.target.size() : size_t(rules.max_length) + 1;
  require(rules.max_length >= 0 && steps <= size_t(shape.target_positions),
          "a target of at most " + std::to_string(shape.target_positions) + " tokens");
  require(within(rules.beam - 1, kMaxBeam) && rules.groups > 0 && rules.beam % rules.groups == 0 &&
              steps * rules.beam < (1 << 24),
          "a beam of 1 to 256 that its groups divide");
  require(rules.prune_margin <= 0 || (rules.groups == 1 && !rules.sampling),
          "no pruning with groups or sampling");
  if (request.screen) {
    require(request.screen->width() == shape.key_width &&
                request.screen->vocabulary() == shape.vocabulary && !rules.sampling &&
                !request.mixer,
            "a screen only for this model's output layer, with no sampling or mixer");
  }
  require(request.memory ? within(request.rule.k - 1, kMaxNeighbors) : request.rule.k == 0,
          "k from 1 to 1024 with a store, and none without");
  if (request.memory && request.memory->width()) {
    require(request.memory->width() == shape.key_width,
            "keys of width " + std::to_string(shape.key_width) + " (this model's), got " +
                std::to_string(request.memory->width()));
  }
}

// One thread's stream and all that lives on it.
struct Lane {
  Lane(const Device& device, const Model& model, const BatchLimits& limits, Team& team, int index)
      : stream(device.open(team, index)),
        work(model, *stream),
        batch(work, limits.sweep_steps),
        forced(work) {}

  std::unique_ptr<Stream> stream;
  Workspace work;
  Batch batch;
  ForcedPass forced;
};

}  // namespace

Engine::Engine(const Device& device, const Model& model)
    : device_(device),
      model_(model),
      limits_(model.limits(device.limits())),
      team_(device.lanes()),
      busy_lanes_(device.lanes()) {
  for (int lane = 0; lane < device.lanes(); ++lane)
    threads_.emplace_back([this, lane] { serve(lane); });
}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  for (const auto& job : queue_) job->cancel();
}

void Engine::submit(const Jobs& jobs) {
  for (const std::thread& thread : threads_) {  // it would wait for itself
    require(thread.get_id() != std::this_thread::get_id(),
            "no request from inside one of this engine's callbacks");
  }
  const ModelShape shape = model_.shape();
  for (const auto& job : jobs) check(job->request, shape);
  {
    const std::lock_guard lock(mutex_);
    queue_.insert(queue_.end(), jobs.begin(), jobs.end());
    queued_ = queue_.size();
  }
  changed_.notify_all();
}

// Takes jobs of one kind from the head of the queue, as many as fit this lane and are its share.
Jobs Engine::take(const Batch& batch) {
  // Waiting for room for several sentences gives the encoder enough rows to run well.
  if (!queued_ || batch.expected_rows() > limits_.decoder_rows * limits_.refill_share) return {};
  const std::lock_guard lock(mutex_);
  const int idle_lanes = device_.lanes() - busy_lanes_;
  if (!batch.empty() && idle_lanes) return {};
  const size_t share = (queue_.size() + idle_lanes) / (idle_lanes + 1);
  Jobs taken;
  int rows = batch.expected_rows(), running = batch.source_tokens(), tokens = 0;
  while (!queue_.empty() && taken.size() < share) {
    const Request& request = queue_.front()->request;
    tokens += std::max(request.source.size(), request.target.size());
    if (!request.is_forced()) {
      rows += expected_rows(request.rules);
      running += request.source.size();
      const bool alone = batch.empty() && taken.empty();
      if (!alone && (rows > limits_.decoder_rows || running > limits_.source_tokens)) break;
    }
    if (!taken.empty() &&
        (tokens > limits_.encoder_tokens || request.is_forced() != taken[0]->request.is_forced()))
      break;
    if (queue_.front()->claim()) taken.push_back(queue_.front());
    queue_.pop_front();
  }
  queued_ = queue_.size();
  return taken;
}

// Helps the busy lanes, or sleeps, until there is something to take. False when stopping.
bool Engine::wait_for_jobs() {
  --busy_lanes_;
  const auto called = [&] { return queued_ || stopping_; };
  while (!called()) {
    const bool needed = team_.helpers() < kHelpersPerLane * busy_lanes_;
    if (needed && team_.help([&] { return !called() && busy_lanes_; })) continue;
    std::unique_lock lock(mutex_);
    if (busy_lanes_) {
      changed_.wait_for(lock, std::chrono::milliseconds(needed ? 1 : 5), called);
    } else if (!called()) {
      changed_.wait(lock);  // woken by a job that another lane takes, this one goes to help
    }
  }
  ++busy_lanes_;
  return !stopping_;
}

void Engine::serve(int index) {
  std::unique_ptr<Lane> lane;
  while (!stopping_) {
    if ((!lane || lane->batch.empty()) && !wait_for_jobs()) break;
    Jobs taken;
    try {
      if (!lane) lane = std::make_unique<Lane>(device_, model_, limits_, team_, index);
      while (!stopping_ && !(taken = take(lane->batch)).empty()) {
        if (!taken[0]->request.is_forced()) {
          lane->batch.admit(taken);
          continue;
        }
        lane->forced.run(taken);
        if (!lane->batch.empty()) break;  // a long build must not starve the searches
      }
      if (!lane->batch.empty()) lane->batch.step();
    } catch (...) {
      const Jobs running = lane ? lane->batch.jobs() : Jobs{};
      if (!lane) {  // it cannot start, and whoever is waiting must hear why
        const std::lock_guard lock(mutex_);
        for (; !queue_.empty(); queue_.pop_front()) {
          if (queue_.front()->claim()) taken.push_back(queue_.front());
        }
        queued_ = 0;
      }
      lane.reset();
      taken.insert(taken.end(), running.begin(), running.end());
      for (const auto& job : taken) job->finish(std::current_exception());
    }
  }
  for (const auto& job : lane ? lane->batch.jobs() : Jobs{}) {
    job->cancel();
    job->finish();
  }
}

}  // namespace knnmt
