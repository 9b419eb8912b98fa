// What the model and the search need from a device. Each back end implements these two classes.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "backend/ops.h"

namespace knnmt {

class Memory;
class Screen;
class Team;
struct Query;

// The device is absent, unsupported or out of memory.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Buffer = std::shared_ptr<void>;

// A linear layer in host memory.
struct LinearView {
  const float* weight = nullptr;  // [outputs, inputs]
  const float* bias = nullptr;    // [outputs], or null
  int outputs = 0, inputs = 0;
};

// A linear layer in whatever form the device multiplies fastest.
class Matrix {
 public:
  virtual ~Matrix() = default;
  int outputs = 0, inputs = 0;
};

// `bytes` to be copied between the host and the device.
struct Transfer {
  void* to;
  const void* from;
  size_t bytes;
};

// What a device may assume of a matrix's inputs. Final states give logits, of which only the
// differences matter.
enum class Inputs { kAny, kRectified, kFinalStates };

// A queue of work for one thread. Calls may return before their work is done; `download` waits.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual Buffer allocate(size_t bytes) = 0;
  // Room that a growing buffer may as well take at once, as it costs nothing until it is written.
  virtual size_t free_room() const { return 0; }
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // Many at once, for devices on which each has a cost of its own.
  virtual void upload_all(std::span<const Transfer> transfers) {
    for (const auto& [to, from, bytes] : transfers) upload(to, from, bytes);
  }
  virtual void download_all(std::span<const Transfer> transfers) {
    for (const auto& [to, from, bytes] : transfers) download(to, from, bytes);
  }

  virtual void embed(const EmbedOp& op) = 0;
  virtual void normalize(const NormWeights& norm, const float* input, int rows, float* output) = 0;
  virtual void linear(const LinearOp& op) = 0;
  // For an op that adds to its output, with no activation. The sum is normalised in place.
  virtual void add_and_normalize(const LinearOp& op, const NormWeights& norm) {
    linear(op);
    normalize(norm, op.output, op.rows, op.output);
  }
  virtual void cache(const CacheOp& op) = 0;
  virtual void attend(const AttentionOp& op) = 0;
  virtual void cache_and_attend(const CacheOp& own, const AttentionOp& op) {
    cache(own);
    attend(op);
  }
  virtual void average(const AverageOp& op) = 0;

  virtual void retrieve(const Memory& memory, const Query& query, const Neighbors& found) = 0;
  virtual void select(const SelectOp& op) = 0;
  // The same from the decoder's final states, computing only the logits that can matter.
  virtual void select_screened(const SelectOp&, const Screen&, const float* /*states*/) {
    throw std::invalid_argument("expected no screen on this device");
  }

  // Describes every live hypothesis as a row; row i takes `entries[i]`.
  virtual void list_rows(ActiveBeams beams, const int32_t* entries, Row* rows) = 0;
  // Moves each beam one token on and reports how many of its hypotheses live.
  virtual void advance(ActiveBeams beams, const Candidate* candidates, int candidate_stride,
                       int32_t* live) = 0;
};

// How much work suits one stream.
struct BatchLimits {
  int decoder_rows;    // in a search step
  int source_tokens;   // of all running searches, which bounds the caches
  int encoder_tokens;  // in one pass of the encoder
  // Sentences join a running batch once it has shrunk to this share of `decoder_rows`.
  float refill_share = 0.875f;
  // Every so many steps, a search gives back the cache entries of its dropped hypotheses. That
  // takes a download, so 0 leaves them until it ends.
  int sweep_steps = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  // Stacks `parts` by their outputs.
  virtual std::unique_ptr<Matrix> pack(std::span<const LinearView> parts, Inputs inputs) const = 0;
  // The device's view of host data, which must outlive it.
  virtual Buffer constant(const void* host, size_t bytes) const = 0;

  virtual size_t cache_element_bytes() const = 0;
  virtual BatchLimits limits() const = 0;
  // How many streams are worth running side by side.
  virtual int lanes() const = 0;
  virtual std::unique_ptr<Stream> open(Team& team, int lane) const = 0;
};

// Device memory that grows to the largest size asked of it. Growing drops the contents.
template <class T>
class Scratch {
 public:
  T* reserve(Stream& stream, size_t count) {
    if (count > capacity_) {
      buffer_ = stream.allocate((count + count / 4) * sizeof(T));
      capacity_ = count + count / 4;
    }
    return get();
  }

  Transfer transfer_from(Stream& stream, std::span<const T> values) {
    return {reserve(stream, values.size()), values.data(), values.size_bytes()};
  }

  T* assign(Stream& stream, std::span<const T> values) {
    const auto [to, from, bytes] = transfer_from(stream, values);
    if (bytes) stream.upload(to, from, bytes);
    return get();
  }

  T* get() const { return static_cast<T*>(buffer_.get()); }

 private:
  Buffer buffer_;
  size_t capacity_ = 0;
};

template <class T>
std::vector<T> download(Stream& stream, const T* device, size_t count) {
  std::vector<T> host(count);
  if (count) stream.download(host.data(), device, count * sizeof(T));
  return host;
}

}  // namespace knnmt
