#include "cuda/memory.h"

#include <algorithm>
#include <future>
#include <mutex>

#include "cuda/device.h"

namespace knnmt::cuda {
namespace {

constexpr int kFaissMostCandidates = 2048;
constexpr size_t kMostScores = 1 << 26;  // bounds the memory of a scan
constexpr int kRowsPerThread = 8;
constexpr int64_t kProjectedAtOnce = 1 << 18;

std::mutex faiss_mutex;  // a GPU index takes one search at a time

}  // namespace

DeviceEntries::DeviceEntries(std::vector<Segment> segments, int width) {
  const auto move = [&]<class T>(const T*& array, size_t count) {
    buffers_.push_back(to_device(array, count * sizeof(T)));
    array = static_cast<const T*>(buffers_.back().get());
  };
  for (Segment& segment : segments) {
    size += segment.size;
    has_keys &= segment.float_keys || segment.int8_keys;
    move(segment.float_keys, segment.size * width);
    move(segment.int8_keys, segment.size * width);
    move(segment.scales, segment.size);
    move(segment.values, segment.size);
    move(segment.pairs, segment.size);
  }
  view = {segments.data(), int(segments.size()), width, 0, {}, {}};
  move(view.segments, segments.size());
}

void DeviceEntries::project(const Matrix& projection,
                            const std::function<void(int, uintptr_t)>& take) const {
  CudaStream stream(Precision::kBFloat16);
  Scratch<float> keys, projected;
  for (int64_t first = 0; first < size; first += kProjectedAtOnce) {
    const int count = std::min(kProjectedAtOnce, size - first);
    stream.queue.push(
        read_keys({view, first, count, keys.reserve(stream, size_t(count) * view.width)}));
    stream.linear({&projection, keys.get(), count,
                   projected.reserve(stream, size_t(count) * projection.outputs)});
    stream.queue.wait();
    take(count, uintptr_t(projected.get()));
    check(cudaStreamSynchronize(faiss_stream()), "fill an index");
  }
}

cudaStream_t faiss_stream() {
  static const Buffer* stream = new Buffer(make_stream());
  return static_cast<cudaStream_t>(stream->get());
}

void DeviceMemory::search(const Query& query, const Neighbors& found) const {
  CudaStream stream(Precision::kBFloat16);
  Scratch<float> keys, distances;
  Scratch<int32_t> tokens;
  Scratch<int64_t> entries;
  const size_t size = size_t(query.rows) * found.stride;
  Query own = query;
  own.keys = keys.assign(stream, {query.keys, size_t(query.rows) * width()});
  stream.retrieve(*this, own,
                  {distances.reserve(stream, size), tokens.reserve(stream, size),
                   entries.reserve(stream, size), found.stride});
  stream.download(found.distances, distances.get(), size * sizeof(float));
  stream.download(found.tokens, tokens.get(), size * sizeof(int32_t));
  stream.download(found.entries, entries.get(), size * sizeof(int64_t));
}

Retriever::Retriever(Stream& stream, Queue& queue) : stream_(stream), queue_(queue) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  handover_ = Buffer(event, cudaEventDestroy);
}

void Retriever::retrieve(const DeviceMemory& memory, const Query& query, const Neighbors& found) {
  const SortedPairs excluded{excluded_.assign(stream_, query.excluded_pairs),
                             int(query.excluded_pairs.size())};
  const auto wanted = [&](const DeviceShard& shard) {
    return std::max(shard.candidates, query.k + query.k / 4);
  };
  size_t most = 0;
  for (const DeviceShard& shard : memory.shards)
    most += shard.index ? kFaissMostCandidates : wanted(shard);
  Hit* hits = hits_.reserve(stream_, most * query.rows);

  int count = 0;
  int64_t first = 0;
  for (const DeviceShard& shard : memory.shards) {
    const int earlier = count;
    Hit* own = hits + size_t(count) * query.rows;
    if (shard.host) {
      count += ask_host(shard, query, first, memory.threads, own);
    } else {
      MeasureOp op{shard.entries->view, query.keys,    nullptr, nullptr,
                   query.rows,          wanted(shard), own};
      op.entries.first = first;
      op.entries.removed = {static_cast<const int32_t*>(shard.removed.get()), shard.removed_count};
      op.entries.excluded = excluded;
      count += shard.index ? ask_faiss(shard, op, query.k) : scan(shard, op);
    }
    if (const auto* replaced = static_cast<const int32_t*>(shard.replaced_tokens.get())) {
      queue_.push(emphasize(
          {hits, query.rows, earlier, count - earlier, query.k, replaced, first, shard.reach}));
      count = earlier + query.k;
    }
    first += shard.size;
  }
  queue_.push(keep_nearest({hits, query.rows, count, query.k, found}));
}

void Retriever::find_best(const Matrix& matrix, const float* queries, ProposeOp op) {
  const int rows = op.rows, block = std::clamp<size_t>(kMostScores / matrix.outputs, 1, rows);
  float* scores = scores_.reserve(stream_, size_t(block) * matrix.outputs);
  op.scores = scores;
  op.size = matrix.outputs;
  for (int first = 0; first < rows; first += block, op.ids += size_t(block) * op.count) {
    op.rows = std::min(block, rows - first);
    stream_.linear({&matrix, queries + size_t(first) * matrix.inputs, op.rows, scores});
    queue_.push(propose(op));
  }
}

int Retriever::scan(const DeviceShard& shard, MeasureOp op) {
  op.count = std::min(op.count, shard.matrix->outputs);
  int64_t* ids = ids_.reserve(stream_, size_t(op.rows) * op.count);
  find_best(*shard.matrix, op.queries, {op.entries, nullptr, op.rows, 0, op.count, ids});
  op.ids = ids;
  queue_.push(measure(op));
  return op.count;
}

int Retriever::ask_faiss(const DeviceShard& shard, MeasureOp op, int k) {
  const float* queries = op.queries;
  if (shard.matrix) {
    float* projected = projected_.reserve(stream_, size_t(op.rows) * shard.matrix->outputs);
    stream_.linear({shard.matrix, op.queries, op.rows, projected});
    queries = projected;
  }
  int64_t* lists = nullptr;
  if (shard.centroids && shard.index->takes_lists()) {  // Faiss would not use the tensor cores
    lists = lists_.reserve(stream_, size_t(op.rows) * shard.probes);
    list_distances_.reserve(stream_, size_t(op.rows) * shard.probes);  // wanted, but never used
    find_best(*shard.centroids, queries, {{}, nullptr, op.rows, 0, shard.probes, lists});
  }
  // Faiss cannot skip hidden entries, so it is asked for spares, and for more if they run out.
  if (op.entries.hides()) op.count *= 2;
  for (;; op.count *= 4) {
    op.count = std::min(op.count, kFaissMostCandidates);
    call_faiss(*shard.index, queries, lists, op);
    queue_.push(measure(op));
    if (!op.entries.hides() || op.count == kFaissMostCandidates) return op.count;
    queue_.push(find_shortfall({op, k, is_short_.reserve(stream_, op.rows)}));
    if (!std::ranges::count(download(stream_, is_short_.get(), op.rows), 1)) return op.count;
  }
}

void Retriever::call_faiss(const FaissIndex& index, const float* queries, const int64_t* lists,
                           MeasureOp& op) {
  op.estimates = estimates_.reserve(stream_, size_t(op.rows) * op.count);
  op.ids = ids_.reserve(stream_, size_t(op.rows) * op.count);
  const auto hand_over = [&](cudaStream_t from, cudaStream_t to) {
    const auto event = static_cast<cudaEvent_t>(handover_.get());
    check(cudaEventRecord(event, from), "order its streams");
    check(cudaStreamWaitEvent(to, event, 0), "order its streams");
  };
  const cudaStream_t ours = queue_.flush();
  const std::lock_guard lock(faiss_mutex);
  hand_over(ours, faiss_stream());
  try {
    if (lists) {
      index.search_lists(op.rows, queries, op.count, lists, list_distances_.get(), estimates_.get(),
                         ids_.get());
    } else {
      index.search(op.rows, queries, op.count, estimates_.get(), ids_.get());
    }
  } catch (const std::exception& error) {
    cudaStreamSynchronize(faiss_stream());  // before our buffers go
    const std::string cause = error.what();
    throw DeviceError("Faiss cannot search on the GPU (" + cause.substr(0, cause.find('\n')) +
                      "). Free some GPU memory, lower KNNMT_CUDA_ROWS, or use the device cpu.");
  }
  hand_over(faiss_stream(), ours);
  ++counters.faiss_searches;
}

int Retriever::ask_host(const DeviceShard& shard, const Query& query, int64_t first, int threads,
                        Hit* hits) {
  const size_t rows = query.rows, k = query.k, width = shard.host->width();
  const auto keys = download(stream_, query.keys, rows * width);
  std::vector<float> distances(rows * k);
  std::vector<int32_t> tokens(rows * k);
  std::vector<int64_t> entries(rows * k);
  const Neighbors found{distances.data(), tokens.data(), entries.data(), query.k};
  const auto search = [&](size_t begin, size_t end) {
    Query part = query;
    part.keys = keys.data() + begin * width;
    part.rows = end - begin;
    shard.host->search(part, found.from_row(begin));
  };
  if (shard.host->is_remote()) threads = 1;
  const size_t parts = std::clamp<size_t>(rows / kRowsPerThread, 1, threads);
  std::vector<std::future<void>> others;
  for (size_t i = 1; i < parts; ++i)
    others.push_back(
        std::async(std::launch::async, search, rows * i / parts, rows * (i + 1) / parts));
  search(0, rows / parts);
  for (auto& other : others) other.get();
  ++counters.host_searches;

  std::vector<Hit> own(rows * k);
  for (size_t i = 0; i < own.size(); ++i)
    own[i % k * rows + i / k] = {distances[i], tokens[i], entries[i] < 0 ? -1 : first + entries[i]};
  stream_.upload(hits, own.data(), own.size() * sizeof(Hit));
  return k;
}

}  // namespace knnmt::cuda
