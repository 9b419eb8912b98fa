// The arguments of each kernel. Pointers are device memory and matrices are row-major float32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace knnmt {

struct Beam;
class Matrix;

// One token on its way through the encoder or the decoder.
//
// Keys and values live in pools of fixed-size entries. A row writes its own entry once and reads
// the others through lists, so hypotheses share their ancestors and nothing is ever reordered.
struct Row {
  int32_t token;
  int32_t position;
  int32_t entry;
  int32_t source_length;
  const int32_t* source;   // [source_length], entries of the source pool
  const int32_t* history;  // [position + 1], entries of the target pool; decoder only
  float temperature;
  int32_t hypothesis;  // which of `beam`'s; searches only
  Beam* beam;
};

struct Rows {
  const Row* data;
  int count;
  bool independent = false;  // no row reads an entry that another of them writes

  Rows slice(int first, int size) const { return {data + first, size, independent}; }
};

struct EmbedOp {
  Rows rows;
  const float* table;  // [vocabulary, width]
  int vocabulary, width;
  int unknown;  // stands in for tokens beyond the vocabulary
  float scale;
  const float* positions;  // [any, width], or null
  float* output;           // [rows, width]
};

struct NormWeights {
  const float* gain = nullptr;  // [width]
  const float* bias = nullptr;  // [width], or null
  int width = 0;
  float epsilon = 0;
  bool centered = false;  // false is RMS norm
};

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };
enum class Write { kStore, kAdd, kMultiply };
// Who reads an output. Unless anyone may, a device can keep it in a form that suits that reader.
enum class Reader { kAnyone, kAttention, kNextLinear };

// output (=, += or *=) activation(norm(input) * matrix^T + bias)
struct LinearOp {
  const Matrix* matrix;
  const float* input;  // [rows, matrix.inputs]
  int rows;
  float* output;  // [rows, matrix.outputs]
  const NormWeights* norm = nullptr;
  Activation activation = Activation::kNone;
  Write write = Write::kStore;
  Reader reader = Reader::kAnyone;  // kAttention: `cache` and `attend`, before the next linear
};

// One layer's place in a pool: entry e has its key at element e * stride + offset, and its value
// right after. The element type is the device's choice.
struct CacheView {
  void* pool;
  size_t stride, offset;
};

// Writes `width` floats of each row to the row's entry.
struct CacheOp {
  Rows rows;
  const float* input;
  int input_stride, width;
  CacheView cache;
};

enum class Span { kSource, kHistory };

struct AttentionOp {
  Rows rows;
  const float* queries;
  int query_stride, heads, head_width;
  CacheView cache;
  Span span;
  float* output;                // [rows, heads * head_width], for the next linear alone
  const float* bias = nullptr;  // [heads, 2 * reach + 1] by key position - query position
  int reach = 0;
  float* mean_weights = nullptr;  // [rows, weights_stride], averaged over heads
  int weights_stride = 0;
};

// Adds one member of an ensemble to `mean`. After the last, softmax(mean / temperature) is the
// average of the members' softmax(logits / temperature).
struct AverageOp {
  Rows rows;
  const float* logits;  // [rows, vocabulary]
  int vocabulary, member, members;
  float* mean;  // [rows, vocabulary]
};

// Nearest first. A missing neighbour comes last, with distance +inf, token -1 and entry -1.
struct Neighbors {
  float* distances;  // [rows, stride], squared L2
  int32_t* tokens;
  int64_t* entries;
  int stride;

  Neighbors from_row(size_t row) const {
    return {distances + row * stride, tokens + row * stride, entries + row * stride, stride};
  }
};

struct Candidate {
  float log_prob;
  int32_t token;
};

// The fused kernel: softmax, neighbours' votes, interpolation, bans and selection.
struct SelectOp {
  Rows rows;
  float* logits;  // [rows, vocabulary]; may be overwritten
  int vocabulary;
  Neighbors neighbors;    // each row reads its beam's `rule.k`
  Candidate* candidates;  // [rows, candidate_stride]: `candidates_wanted` each, best first
  int candidate_stride;
};

// A running search and the first of its rows in this step.
struct ActiveBeam {
  Beam* beam;
  int32_t first_row;
};

struct ActiveBeams {
  const ActiveBeam* data;
  int count;
};

}  // namespace knnmt
