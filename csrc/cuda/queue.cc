#include "cuda/queue.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace knnmt::cuda {
namespace {

constexpr size_t kStagingBytes = 16 << 20;
constexpr size_t kLargestSpare = 1 << 20;
// Making a graph costs about as much as launching its steps a few times.
constexpr int kSightingsForGraph = 3;
constexpr uint64_t kShortestGraph = 4;
constexpr size_t kMostGraphs = 128, kMostSightings = 1024;

cudaStream_t as_stream(const Buffer& stream) { return static_cast<cudaStream_t>(stream.get()); }

}  // namespace

Counters counters;

Buffer make_stream() {
  const OnGpu on_gpu;
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Buffer(stream, cudaStreamDestroy);
}

Queue::Queue() : stream_(make_stream()), capture_stream_(make_stream()) {
  void* staging;
  check(cudaHostAlloc(&staging, kStagingBytes, cudaHostAllocMapped), "pin host memory");
  staging_ = Buffer(staging, cudaFreeHost);
}

Queue::~Queue() { cudaStreamSynchronize(as_stream(stream_)); }

int Queue::play(const std::string& tape, cudaStream_t stream) {
  int steps = 0;
  for (const char* next = tape.data(); next != tape.data() + tape.size(); ++steps) {
    Step step;
    std::memcpy(&step, next, sizeof step);
    step.start(next + sizeof step, stream);
    next += sizeof step + step.bytes;
  }
  return steps;
}

// A failure here only means that the tape is launched step by step, which reports real faults.
Buffer Queue::capture(const std::string& tape) {
  const cudaStream_t stream = as_stream(capture_stream_);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
    bool whole = true;
    try {
      play(tape, stream);
    } catch (const DeviceError&) {
      whole = false;
    }
    whole &= cudaStreamEndCapture(stream, &graph) == cudaSuccess;
    if (!whole || cudaGraphInstantiateWithFlags(&executable, graph, 0) != cudaSuccess)
      executable = nullptr;
    if (graph) cudaGraphDestroy(graph);
  }
  cudaGetLastError();
  if (!executable) return nullptr;
  ++counters.graphs_made;
  return Buffer(executable, cudaGraphExecDestroy);
}

cudaGraphExec_t Queue::graph_for(const std::string& tape) {
  auto found = graphs_.find(tape);
  if (found == graphs_.end()) {
    if (sightings_.size() == kMostSightings) sightings_.clear();
    if (++sightings_[std::hash<std::string>()(tape)] % kSightingsForGraph) return nullptr;
    if (graphs_.size() == kMostGraphs) {
      graphs_.erase(std::ranges::min_element(
          graphs_, {}, [](const auto& each) { return each.second.last_used; }));
    }
    found = graphs_.emplace(tape, Graph{capture(tape), 0}).first;
  }
  found->second.last_used = clock_;
  return static_cast<cudaGraphExec_t>(found->second.executable.get());
}

cudaStream_t Queue::flush() {
  const cudaStream_t stream = as_stream(stream_);
  const std::string tape = std::exchange(tape_, {});
  const uint64_t steps = clock_ - std::exchange(flushed_at_, clock_);
  if (const cudaGraphExec_t graph = steps < kShortestGraph ? nullptr : graph_for(tape)) {
    check(cudaGraphLaunch(graph, stream), "launch a graph");
    ++counters.graph_launches;
  } else {
    counters.launches += play(tape, stream);
  }
  return stream;
}

void Queue::wait() {
  check(cudaStreamSynchronize(flush()), "finish its work");
  ++counters.waits;
  staged_ = 0;
  spares_->large.clear();
}

Buffer Queue::allocate(size_t bytes) {
  const bool small = bytes <= kLargestSpare;
  if (small) bytes = std::bit_ceil(std::max<size_t>(bytes, 256));
  if (!small && !spares_->large.empty()) wait();  // so that growing never holds more than it must
  auto& shelf = small ? spares_->small[bytes] : spares_->large;
  if (shelf.empty()) shelf.push_back(cuda::allocate(bytes));
  const Buffer buffer = std::move(shelf.back());
  shelf.pop_back();
  return Buffer(buffer.get(),
                [buffer, &shelf, alive = spares_](void*) { shelf.push_back(buffer); });
}

void Queue::exchange(std::span<const Transfer> transfers, bool upward) {
  if (transfers.empty()) return;
  const auto padded = [](size_t bytes) { return round_up<size_t>(bytes, 16); };
  size_t total = padded(transfers.size_bytes()), most = 0;
  for (const Transfer& each : transfers) {
    total += padded(each.bytes);
    most = std::max(most, each.bytes);
  }
  if (total > kStagingBytes) {
    const cudaStream_t stream = flush();
    for (const auto& [to, from, bytes] : transfers)
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy");
    flushed_at_ = ++clock_;
    return wait();
  }

  // One kernel moves them all. It reads its list from the staging area, so the tape stays the same.
  if (staged_ + total > kStagingBytes) wait();
  char* place = static_cast<char*>(staging_.get()) + std::exchange(staged_, staged_ + total);
  auto* listed = reinterpret_cast<Transfer*>(place);
  place += padded(transfers.size_bytes());
  for (size_t i = 0; i < transfers.size(); ++i) {
    const auto& [to, from, bytes] = transfers[i];
    if (upward) std::memcpy(place, from, bytes);
    listed[i] = upward ? Transfer{to, place, bytes} : Transfer{place, from, bytes};
    place += padded(bytes);
  }
  push(transfer(listed, transfers.size(), most));
  if (upward) return;
  wait();
  for (size_t i = 0; i < transfers.size(); ++i)
    std::memcpy(transfers[i].to, listed[i].to, listed[i].bytes);
}

}  // namespace knnmt::cuda
