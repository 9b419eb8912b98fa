// A memory whose shards lie on the device, or on the host where they do not fit.
#pragma once

#include <functional>
#include <optional>

#include "cuda/matrix.h"
#include "cuda/queue.h"

namespace knnmt::cuda {

// A shard's segments, copied to the device.
class DeviceEntries {
 public:
  DeviceEntries(std::vector<Segment> segments, int width);

  // Calls take(rows, device address) with projection * key for each block of entries in turn.
  // `take` may leave work that reads them on Faiss's stream.
  void project(const Matrix& projection, const std::function<void(int, uintptr_t)>& take) const;

  Entries view{};
  int64_t size = 0;
  bool has_keys = true;

 private:
  std::vector<Buffer> buffers_;
};

// Every Faiss index on the GPU must be given this stream. It lasts as long as the process, as Faiss
// expects, and events place its work inside that of the searching queue.
cudaStream_t faiss_stream();

// Its pointers are borrowed.
struct DeviceShard {
  int64_t size = 0;
  Buffer replaced_tokens;  // these two are as in Shard
  float reach = 0;
  const Memory* host = nullptr;  // if set, it is searched there and nothing below is used

  const DeviceEntries* entries = nullptr;
  // With an index, the projection of its queries, if any. Without, it scores every entry.
  const Matrix* matrix = nullptr;
  std::optional<FaissIndex> index;
  // If set, it scores the index's lists, and Faiss is handed the best `probes`.
  const Matrix* centroids = nullptr;
  int probes = 0;
  int candidates = 0;  // the fewest to re-rank
  Buffer removed;      // sorted pairs
  int removed_count = 0;
};

class DeviceMemory : public Memory {
 public:
  // `threads` search the shards that are on the host.
  DeviceMemory(std::vector<DeviceShard> shards, int width, int threads)
      : Memory(width), shards(std::move(shards)), threads(threads) {}

  void search(const Query& query, const Neighbors& found) const override;

  const std::vector<DeviceShard> shards;
  const int threads;
};

// One stream's working memory for searches.
class Retriever {
 public:
  Retriever(Stream& stream, Queue& queue);

  void retrieve(const DeviceMemory& memory, const Query& query, const Neighbors& found);

 private:
  // These write a shard's hits, and return how many there are for each row.
  int scan(const DeviceShard& shard, MeasureOp op);
  int ask_faiss(const DeviceShard& shard, MeasureOp op, int k);
  int ask_host(const DeviceShard& shard, const Query& query, int64_t first, int threads, Hit* hits);

  // Runs `op` on the scores that `matrix` gives the queries.
  void find_best(const Matrix& matrix, const float* queries, ProposeOp op);
  // Faiss chooses the lists itself if `lists` is null.
  void call_faiss(const FaissIndex& index, const float* queries, const int64_t* lists,
                  MeasureOp& op);

  Stream& stream_;
  Queue& queue_;
  Buffer handover_;  // an event
  Scratch<float> scores_, projected_, list_distances_, estimates_;
  Scratch<int64_t> lists_, ids_;
  Scratch<int32_t> excluded_, is_short_;
  Scratch<Hit> hits_;
};

}  // namespace knnmt::cuda
