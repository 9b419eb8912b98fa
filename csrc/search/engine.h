// The scheduler: a queue of jobs, and threads that each keep a batch full from it.
#pragma once

#include <deque>
#include <thread>

#include "backend/team.h"
#include "model/model.h"
#include "search/job.h"

namespace knnmt {

class Batch;

class Engine {
 public:
  // The device and the model must outlive the engine.
  Engine(const Device& device, const Model& model);
  // Cancels what is left.
  ~Engine();

  // Throws std::invalid_argument, and queues none, if any request does not suit the model.
  void submit(const Jobs& jobs);

 private:
  void serve(int lane);
  Jobs take(const Batch& batch);
  bool wait_for_jobs();

  const Device& device_;
  const Model& model_;
  const BatchLimits limits_;
  Team team_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Job>> queue_;
  std::atomic<size_t> queued_{0};
  std::atomic<int> busy_lanes_;
  std::atomic<bool> stopping_{false};
  std::vector<std::thread> threads_;
};

}  // namespace knnmt
