#include "cpu/device.h"

#include "cpu/kernels.h"
#include "cpu/linear.h"
#include "cpu/screen.h"
#include "cpu/select.h"
#include "retrieval/memory.h"
#include "search/advance.h"

namespace knnmt::cpu {
namespace {

class CpuStream : public Stream {
 public:
  CpuStream(bool half_cache, Helpers helpers) : half_cache_(half_cache), helpers_(helpers) {}

  Buffer allocate(size_t bytes) override { return cpu::allocate(bytes); }
  size_t free_room() const override { return 64 << 20; }
  void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

  void embed(const EmbedOp& op) override {
    const size_t width = op.width;
    for (int i = 0; i < op.rows.count; ++i) {
      const Row& row = op.rows.data[i];
      const int token = row.token < op.vocabulary ? row.token : op.unknown;
      float* output = op.output + i * width;
      kernels().rescale(op.table + token * width, width, op.scale, 0, output);
      if (!op.positions) continue;
      for (size_t j = 0; j < width; ++j) output[j] += op.positions[row.position * width + j];
    }
  }

  void normalize(const NormWeights& norm, const float* input, int rows, float* output) override {
    each_row(rows, 32, [&](size_t row) {
      kernels().normalize(norm, input + row * norm.width, output + row * norm.width);
    });
  }

  void linear(const LinearOp& op) override { cpu::linear(op, helpers_); }

  void cache(const CacheOp& op) override {
    each_row(op.rows.count, 32, [&](size_t row) {
      const float* input = op.input + row * op.input_stride;
      const size_t at = op.rows.data[row].entry * op.cache.stride + op.cache.offset;
      if (half_cache_) {
        kernels().store_halves(input, op.width, static_cast<uint16_t*>(op.cache.pool) + at);
      } else {
        std::copy_n(input, op.width, static_cast<float*>(op.cache.pool) + at);
      }
    });
  }

  void attend(const AttentionOp& op) override {
    const auto kernel = half_cache_ ? kernels().attend_halves : kernels().attend_floats;
    each_row(op.rows.count, 1, [&](int index) {
      thread_local HostScratch<float> scores;
      const Row& row = op.rows.data[index];
      const size_t keys = std::max(row.source_length, row.position + 1);
      kernel(op, index, scores.reserve(op.heads * (keys + 32)));
    });
  }

  void average(const AverageOp& op) override {
    each_row(op.rows.count, 1, [&](int row) { average_row(op, row); });
  }

  void retrieve(const Memory& memory, const Query& query, const Neighbors& found) override {
    if (memory.is_remote()) return memory.search(query, found);
    helpers_.share(query.rows, 1, [&](int first, int last) {
      Query part = query;
      part.keys += size_t(first) * memory.width();
      part.rows = last - first;
      memory.search(part, found.from_row(first));
    });
  }

  void select(const SelectOp& op) override {
    each_row(op.rows.count, 1, [&](size_t row) {
      select_row(op, row, op.logits + row * op.vocabulary, op.vocabulary);
    });
  }

  void select_screened(const SelectOp& op, const Screen& screen, const float* states) override {
    screen.select(op, states, helpers_);
  }

  void list_rows(ActiveBeams beams, const int32_t* entries, Row* rows) override {
    for (const auto& [beam, first] : std::span(beams.data, beams.count)) {
      for (int i = 0; i < beam->live; ++i) list_row(*beam, i, entries[first + i], rows[first + i]);
    }
  }

  void advance(ActiveBeams beams, const Candidate* candidates, int stride, int32_t* live) override {
    for (const auto& [beam, first] : std::span(beams.data, beams.count)) {
      Extension ranked[2 * kMaxBeam];
      advance_beam(*beam, candidates + size_t(first) * stride, stride, ranked);
      *live++ = beam->live;
    }
  }

 private:
  template <class Work>
  void each_row(int rows, int grain, const Work& work) const {
    helpers_.share(rows, grain, [&](int first, int last) {
      for (int row = first; row < last; ++row) work(row);
    });
  }

  bool half_cache_;
  Helpers helpers_;
};

class CpuDevice : public Device {
 public:
  CpuDevice(Precision precision, int threads) : precision_(precision), threads_(threads) {
    kernels();  // a bad KNNMT_ISA is reported here, not from a worker
  }

  std::unique_ptr<Matrix> pack(std::span<const LinearView> parts, Inputs inputs) const override {
    return std::make_unique<PackedMatrix>(parts, precision_, inputs, threads_);
  }

  Buffer constant(const void* host, size_t) const override {
    return Buffer(const_cast<void*>(host), [](void*) {});
  }

  size_t cache_element_bytes() const override { return half_cache() ? 2 : 4; }

  BatchLimits limits() const override {
    return {.decoder_rows = 64, .source_tokens = 1280, .encoder_tokens = 256, .sweep_steps = 4};
  }

  int lanes() const override { return threads_; }

  std::unique_ptr<Stream> open(Team& team, int lane) const override {
    return std::make_unique<CpuStream>(half_cache(), Helpers{&team, lane});
  }

 private:
  bool half_cache() const { return precision_ == Precision::kInt8; }

  Precision precision_;
  int threads_;
};

}  // namespace

std::unique_ptr<Device> make_device(Precision precision, int threads) {
  if (threads < 1) throw std::invalid_argument("expected at least one thread");
  return std::make_unique<CpuDevice>(precision, threads);
}

}  // namespace knnmt::cpu
