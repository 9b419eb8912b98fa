// Every kernel, as a function that describes its launch. None allocates or waits, so a CUDA graph
// can hold any of them, and none uses atomics, so each gives the same bits on every run.
#pragma once

#include <cuda_runtime.h>

#include "backend/backend.h"
#include "backend/numbers.h"
#include "retrieval/dense.h"
#include "retrieval/memory.h"

namespace knnmt::cuda {

// An early kernel may be started while the one before it runs, which hides the time that starting
// takes. It must call `follow_earlier_kernels` before it touches what others use, or ends.
enum class Start { kInTurn, kEarly };

template <class Op>
struct Launch {
  void (*kernel)(Op);
  dim3 blocks;
  int threads;
  Op op;
  Start start = Start::kInTurn;
};

// Whether this GPU, with the code that was built for it, has early starts.
bool kernels_start_early();
int multiprocessors();

// Of matrices, their inputs, and the caches. Sums and all other values are float32.
enum class Precision { kFloat32, kBFloat16 };

constexpr size_t element_bytes(Precision precision) {
  return precision == Precision::kFloat32 ? 4 : 2;
}

constexpr int kDepthAlignment = 64;
constexpr int kMaxHeadWidth = 512;

// Rows as a matrix product reads them: `width` values, and zeros up to `stride`.
struct PackedRows {
  void* data = nullptr;  // null if nobody wants them
  int width = 0, stride = 0;
  Precision precision = Precision::kFloat32;
};

// A product's output, which is bfloat16 if only attention reads it.
struct Activations {
  const void* data = nullptr;
  Precision precision = Precision::kFloat32;
};

struct NormalizeOp {
  NormWeights norm;  // without a gain, rows are only packed
  const float* input;
  int rows;
  float* output;  // may be null, or the input
  PackedRows packed;
  const BFloat16* addend = nullptr;  // to the input
};

// output (=, += or *=) activation(product)
struct FinishOp {
  const float* product;  // [rows, product_stride]
  int rows, width, product_stride;
  Activation activation;
  Write write;
  float* output;      // [rows, width]
  PackedRows packed;  // if wanted, it is written instead
};

// A whole linear layer, for so few rows that its time goes into launching and reading weights.
struct FewRowsOp {
  const BFloat16* weights;  // [outputs, depth]
  const float* bias;        // or null
  int outputs, inputs, depth;
  NormWeights norm;  // none without a gain
  const float* input;
  int rows;
  Activation activation;
  Write write;
  float* output;
};

struct StoreOp {
  CacheOp cache;
  Activations input;  // in place of the op's own
};

struct AttendOp {
  AttentionOp attention;
  Precision precision;  // the cache's
  Activations queries;  // in place of the op's own
  Activations fresh;    // if any, each row's key and value, to be cached first; spaced as queries
  PackedRows packed;    // if wanted, it is written instead of the output
  int tile_rows = 0;    // `attend` chooses it
};

// Both ends, and the list itself, are memory that the device can address.
struct TransferOp {
  const Transfer* transfers;
};

struct ListRowsOp {
  ActiveBeams beams;
  const int32_t* entries;
  Row* rows;
};

struct AdvanceOp {
  ActiveBeams beams;
  const Candidate* candidates;
  int stride;
  int32_t* live;
};

struct SortedPairs {
  const int32_t* data;
  int count;
};

// A shard's entries, and those of them that a query must not find.
struct Entries {
  KNNMT_PORTABLE bool hides() const { return removed.count || excluded.count; }

  const Segment* segments;
  int segment_count, width;
  int64_t first;  // the number of its first entry in the whole memory
  SortedPairs removed, excluded;
};

// An unusable candidate has distance +inf.
struct alignas(16) Hit {
  float distance;
  int32_t token;
  int64_t entry;
};

// The ids of each row's `count` highest scores, but for hidden entries, or -1.
struct ProposeOp {
  Entries entries;
  const float* scores;  // [rows, size]
  int rows, size, count;
  int64_t* ids;  // [rows, count]
};

// Gives candidates their true distances and their tokens.
struct MeasureOp {
  Entries entries;
  const float* queries;
  const float* estimates;  // [rows, count]; read only for segments without keys
  const int64_t* ids;
  int rows, count;
  Hit* hits;  // [count, rows], so that shards can append theirs
};

// Says of each row whether it has fewer than k usable hits although the index may have more.
struct ShortfallOp {
  MeasureOp measured;
  int k;
  int32_t* is_short;  // [rows]
};

// Applies Shard::replaced_tokens to the last `own` hits, and leaves k in their place.
struct EmphasizeOp {
  Hit* hits;  // [earlier + max(own, k), rows]
  int rows, earlier, own, k;
  const int32_t* replaced_tokens;
  int64_t first;  // the shard's first entry
  float reach;
};

struct KeepNearestOp {
  const Hit* hits;  // [count, rows]
  int rows, count, k;
  Neighbors found;
};

struct ReadKeysOp {
  Entries entries;
  int64_t first;
  int count;
  float* keys;  // [count, width]
};

Launch<TransferOp> transfer(const Transfer* transfers, int count, size_t most_bytes);
Launch<EmbedOp> embed(const EmbedOp& op);
Launch<NormalizeOp> normalize(const NormalizeOp& op);
Launch<FinishOp> finish(const FinishOp& op);
Launch<FewRowsOp> multiply_few_rows(const FewRowsOp& op);
Launch<StoreOp> cache(const StoreOp& op, Precision precision);
Launch<AttendOp> attend(const AttendOp& op);
Launch<AttendOp> average_attention(const AttendOp& op);

// The fused kernel, in its decoding form and its dense form.
Launch<SelectOp> select(const SelectOp& op);
Launch<DenseOp> mix(const DenseOp& op);
Launch<AverageOp> average(const AverageOp& op);

Launch<ListRowsOp> list_rows(const ListRowsOp& op);
Launch<AdvanceOp> advance(const AdvanceOp& op);

Launch<ProposeOp> propose(const ProposeOp& op);
Launch<MeasureOp> measure(const MeasureOp& op);
Launch<ShortfallOp> find_shortfall(const ShortfallOp& op);
Launch<EmphasizeOp> emphasize(const EmphasizeOp& op);
Launch<KeepNearestOp> keep_nearest(const KeepNearestOp& op);
Launch<ReadKeysOp> read_keys(const ReadKeysOp& op);

}  // namespace knnmt::cuda
