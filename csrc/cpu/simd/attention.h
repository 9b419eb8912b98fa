// Attention for one row over a list of cache entries, four entries at a time.
#pragma once

#include "cpu/simd/rows.h"

namespace knnmt::cpu {
namespace {

// Entries lie anywhere in the pool, so the hardware cannot guess the next ones.
template <class Element>
KNNMT_INLINE void prefetch_head(const Element* const (&entries)[4], int first, int count) {
  KNNMT_UNROLL for (int i = 0; i < count; i += 64 / sizeof(Element)) {
    KNNMT_UNROLL for (int j = 0; j < 4; ++j) __builtin_prefetch(entries[j] + first + i);
  }
}

// Turns one head's `count` scores into weights, with zeros after them up to a whole vector.
KNNMT_INLINE void softmax(float* scores, int count) {
  store(scores + count, splat(kLowest));
  Floats top = splat(kLowest), total = {};
  for (int i = 0; i < count; i += kLanes) top = max(load(scores + i), top);
  const float shift = largest(top);
  for (int i = 0; i < count; i += kLanes) {
    const Floats weight = exp_negative(load(scores + i) - shift);
    store(scores + i, weight);
    total += weight;
  }
  const float scale = 1 / sum(total);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) * scale);
}

// HeadWidth is 0 where it is not known at compile time.
template <class Element, int HeadWidth>
void attend_row(const AttentionOp& op, int index, float* scores) {
  const Row& row = op.rows.data[index];
  const int32_t* entries = op.span == Span::kSource ? row.source : row.history;
  const int count = op.span == Span::kSource ? row.source_length : row.position + 1;
  const int heads = op.heads, head_width = HeadWidth ? HeadWidth : op.head_width;
  const int width = heads * head_width, stride = count + 32;
  const float* query = op.queries + size_t(index) * op.query_stride;
  float* output = op.output + size_t(index) * width;

  // The keys of four entries, or past the last of those, the values. Spare places repeat an entry.
  const int padded = (count + 3) / 4 * 4;
  const auto locate = [&](int first, const Element*(&places)[4]) {
    const Element* pool = static_cast<const Element*>(op.cache.pool) + op.cache.offset;
    if (first >= padded) pool += width, first -= padded;
    for (int j = 0; j < 4; ++j)
      places[j] = pool + entries[min(first + j, count - 1)] * op.cache.stride;
  };
  const Element *now[4], *next[4];

  for (int first = 0; first < count; first += 4) {
    locate(first, now);
    locate(first + 4, next);
    for (int head = 0; head < heads; ++head) {
      const int begin = head * head_width;
      prefetch_head(next, begin, head_width);
      Floats dots[4] = {};
      KNNMT_UNROLL for (int i = 0; i < head_width; i += kLanes) {
        const Floats q = load(query + begin + i, head_width - i);
        KNNMT_UNROLL for (int j = 0; j < 4; ++j) {
          dots[j] = fma(q, load(now[j] + begin + i, head_width - i), dots[j]);
        }
      }
      const Floats4 four = sum4(dots[0], dots[1], dots[2], dots[3]);
      std::memcpy(scores + head * stride + first, &four, sizeof four);
    }
  }

  for (int head = 0; head < heads; ++head) {
    float* own = scores + head * stride;
    if (op.bias) {
      const float* bias = op.bias + head * (2 * op.reach + 1) + op.reach;
      const int near = row.position > op.reach ? row.position - op.reach : 0;
      const int far = min(count, row.position + op.reach);
      for (int i = 0; i < near; ++i) own[i] += bias[-op.reach];
      for (int i = near; i < far; ++i) own[i] += bias[i - row.position];
      for (int i = far; i < count; ++i) own[i] += bias[op.reach];
    }
    softmax(own, count);
  }
  for (int i = 0; op.mean_weights && i < count; ++i) {
    float total = 0;
    for (int head = 0; head < heads; ++head) total += scores[head * stride + i];
    op.mean_weights[size_t(index) * op.weights_stride + i] = total / heads;
  }

  std::memset(output, 0, width * sizeof(float));
  for (int first = 0; first < count; first += 4) {
    locate(padded + first, now);
    locate(padded + first + 4, next);
    for (int head = 0; head < heads; ++head) {
      const int begin = head * head_width;
      prefetch_head(next, begin, head_width);
      Floats weights[4];
      KNNMT_UNROLL for (int j = 0; j < 4; ++j) weights[j] =
          splat(scores[head * stride + first + j]);
      KNNMT_UNROLL for (int i = 0; i < head_width; i += kLanes) {
        Floats total = load(output + begin + i, head_width - i);
        KNNMT_UNROLL for (int j = 0; j < 4; ++j) {
          total = fma(weights[j], load(now[j] + begin + i, head_width - i), total);
        }
        store(output + begin + i, total, head_width - i);
      }
    }
  }
}

template <class Element>
void attend(const AttentionOp& op, int row, float* scores) {
  (op.head_width == 64 ? attend_row<Element, 64> : attend_row<Element, 0>)(op, row, scores);
}

}  // namespace
}  // namespace knnmt::cpu
