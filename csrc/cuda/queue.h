// A CUDA stream that replays what repeats.
//
// Work is first written to a tape, arguments and all, and is started only when someone needs its
// results: before Faiss searches, and at the end of a step. A tape that keeps coming back, byte for
// byte, becomes a CUDA graph. Since equal tapes mean equal work, no graph can ever be stale.
#pragma once

#include <atomic>
#include <map>
#include <unordered_map>

#include "cuda/runtime.h"

namespace knnmt::cuda {

// Over the whole process, for tests and benchmarks.
struct Counters {
  std::atomic<int64_t> launches, graph_launches, graphs_made, faiss_searches, host_searches, waits;
};
extern Counters counters;

Buffer make_stream();

class Queue {
 public:
  Queue();
  ~Queue();

  // `work` is a Launch or other plain data, for which start(work, stream) exists.
  template <class Work>
  void push(Work work) {
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&work);  // stray bytes would make equal tapes differ
#endif
    const Step step{sizeof work, [](const char* bytes, cudaStream_t stream) {
                      Work own;
                      std::memcpy(static_cast<void*>(&own), bytes, sizeof own);
                      start(own, stream);
                    }};
    tape_.append(reinterpret_cast<const char*>(&step), sizeof step);
    tape_.append(reinterpret_cast<const char*>(&work), sizeof work);
    ++clock_;
  }

  // Starts all that was pushed, and returns the stream that it runs on.
  cudaStream_t flush();
  void wait();

  // For this queue's work alone. It may be dropped while that is under way.
  Buffer allocate(size_t bytes);
  // The host's side may be reused as soon as these return.
  void upload(std::span<const Transfer> transfers) { exchange(transfers, true); }
  void download(std::span<const Transfer> transfers) { exchange(transfers, false); }

  // Moves on whenever device memory may have been written.
  uint64_t clock() const { return clock_; }

 private:
  struct Step {
    size_t bytes;
    void (*start)(const char* bytes, cudaStream_t stream);
  };

  struct Graph {
    Buffer executable;  // null if the capture failed
    uint64_t last_used;
  };

  // Dropped buffers. Small ones serve again; large ones are freed once the stream is idle.
  struct Spares {
    std::map<size_t, std::vector<Buffer>> small;
    std::vector<Buffer> large;
  };

  static int play(const std::string& tape, cudaStream_t stream);
  Buffer capture(const std::string& tape);
  cudaGraphExec_t graph_for(const std::string& tape);
  void exchange(std::span<const Transfer> transfers, bool upward);

  const OnGpu on_gpu_;
  Buffer stream_, capture_stream_;
  Buffer staging_;  // pinned host memory, which kernels address directly
  size_t staged_ = 0;
  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();

  std::string tape_;
  uint64_t clock_ = 0, flushed_at_ = 0;
  std::unordered_map<size_t, int> sightings_;  // by the tape's hash
  std::unordered_map<std::string, Graph> graphs_;
};

}  // namespace knnmt::cuda
