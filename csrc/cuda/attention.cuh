// What the attention kernels share: where a row's keys are, and where its result goes.
#pragma once

#include "cuda/block.cuh"

namespace knnmt::cuda {

// The cache entries that a row attends to.
struct Attended {
  __device__ Attended(const AttentionOp& op, int index) {
    const Row& row = op.rows.data[index];
    entries = op.span == Span::kSource ? row.source : row.history;
    count = op.span == Span::kSource ? row.source_length : row.position + 1;
    position = row.position;
  }

  const int32_t* entries;
  int count, position;
};

template <class Element>
struct Head {
  __device__ int width() const { return op.heads * op.head_width; }
  __device__ size_t query(size_t row) const {
    return row * op.query_stride + index * op.head_width;
  }

  // The value follows, a whole `width` later. The product of 32-bit factors is one instruction.
  __device__ Element* key(uint32_t entry, int column = 0) const {
    Element* first =
        static_cast<Element*>(op.cache.pool) + op.cache.offset + (index * op.head_width + column);
    const uint32_t stride_bytes = op.cache.stride * sizeof(Element);
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(first) +
                                      uint64_t(entry) * stride_bytes);
  }

  // For a key that lies `offset` positions after the query.
  __device__ float bias(int offset) const {
    if (!op.bias) return 0;
    return op.bias[index * (2 * op.reach + 1) + op.reach + min(max(offset, -op.reach), op.reach)];
  }

  template <int Size>
  __device__ void write(const PackedRows& packed, size_t row, int column,
                        const Vector<float, Size>& values) const {
    column += index * op.head_width;
    if (!packed.data) store(op.output + row * width() + column, values);
    put(packed, row, column, values);
  }

  const AttentionOp& op;
  int index;
};

// For aligned heads up to `kMaxTiledWidth`, with bfloat16 queries. A warp takes `op.tile_rows`
// rows.
constexpr int kMaxTiledWidth = 64, kMostTiledRows = 16;
Launch<AttendOp> attend_in_tiles(const AttendOp& op);

}  // namespace knnmt::cuda
