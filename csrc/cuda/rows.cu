// Kernels that treat each row by itself: copies, embeddings, norms and activations.
#include "cuda/block.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kRowThreads = 128;
constexpr int kColumnsPerThread = 4;

// A block for each row, and for each stretch of a long row.
dim3 row_blocks(int rows, int width) {
  return dim3(rows, pieces(width, kRowThreads * kColumnsPerThread));
}

template <class Visit>
__device__ void for_own_columns(int width, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    const int column = (blockIdx.y * kColumnsPerThread + i) * kRowThreads + threadIdx.x;
    if (column < width) visit(column);
  }
}

template <class Word>
__device__ void copy_words(const Transfer& transfer) {
  const size_t count = transfer.bytes / sizeof(Word);
  for (size_t i = blockIdx.y * blockDim.x + threadIdx.x; i < count; i += gridDim.y * blockDim.x)
    static_cast<Word*>(transfer.to)[i] = static_cast<const Word*>(transfer.from)[i];
}

__global__ void transfer_kernel(TransferOp op) {
  const Transfer transfer = op.transfers[blockIdx.x];
  const size_t bits = uintptr_t(transfer.to) | uintptr_t(transfer.from) | transfer.bytes;
  if (bits % 16 == 0) {
    copy_words<Vector<uint32_t, 4>>(transfer);
  } else if (bits % 4 == 0) {
    copy_words<uint32_t>(transfer);
  } else {
    copy_words<uint8_t>(transfer);
  }
}

__global__ void embed_kernel(EmbedOp op) {
  const Row& row = op.rows.data[blockIdx.x];
  const size_t token = row.token < op.vocabulary ? row.token : op.unknown, width = op.width;
  const float* position = op.positions ? op.positions + row.position * width : nullptr;
  for_own_columns(op.width, [&](int i) {
    const float value = op.table[token * width + i] * op.scale;
    op.output[blockIdx.x * width + i] = position ? value + position[i] : value;
  });
}

__global__ void normalize_kernel(NormalizeOp op) {
  const NormWeights& norm = op.norm;
  const size_t row = blockIdx.x;
  const float* input = op.input + row * norm.width;
  float mean = 0, scale = 1;
  if (norm.centered) {
    for (int i = threadIdx.x; i < norm.width; i += kRowThreads) mean += input[i];
    mean = across_block(mean, Sum()) / norm.width;
  }
  if (norm.gain) {
    float squares = 0;
    for (int i = threadIdx.x; i < norm.width; i += kRowThreads)
      squares += (input[i] - mean) * (input[i] - mean);
    scale = 1 / sqrtf(across_block(squares, Sum()) / norm.width + norm.epsilon);
  }
  for (int i = threadIdx.x; i < norm.width; i += kRowThreads) {
    float value = input[i];
    if (norm.gain) value = (value - mean) * scale * norm.gain[i];
    if (norm.bias) value += norm.bias[i];
    if (op.output) op.output[row * norm.width + i] = value;
    put(op.packed, row, i, value);
  }
  put_padding(op.packed, row, threadIdx.x, kRowThreads);
}

__device__ float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kRelu:
      return fmaxf(x, 0);
    case Activation::kGelu:
      return 0.5f * x * (1 + erff(0.707106781f * x));
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 = sigmoid(2y)
      return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
    case Activation::kSilu:
      return x * sigmoid(x);
    default:
      return x;
  }
}

__global__ void finish_kernel(FinishOp op) {
  const size_t row = blockIdx.x;
  float* output = op.output + row * op.width;
  for_own_columns(op.width, [&](int i) {
    float value = activate(op.activation, op.product[row * op.product_stride + i]);
    if (op.write == Write::kAdd) value += output[i];
    if (op.write == Write::kMultiply) value *= output[i];
    output[i] = value;
    put(op.packed, row, i, value);
  });
  if (blockIdx.y == 0) put_padding(op.packed, row, threadIdx.x, kRowThreads);
}

template <class Element>
__global__ void cache_kernel(CacheOp op) {
  const float* input = op.input + size_t(blockIdx.x) * op.input_stride;
  Element* entry = static_cast<Element*>(op.cache.pool) +
                   op.rows.data[blockIdx.x].entry * op.cache.stride + op.cache.offset;
  for_own_columns(op.width, [&](int i) { entry[i] = narrow<Element>(input[i]); });
}

}  // namespace

Launch<TransferOp> transfer(const Transfer* transfers, int count, size_t most_bytes) {
  // Each word crosses the bus by itself, so many must be under way at once.
  const unsigned spread = pieces(most_bytes + 1, 8 * kRowThreads);
  return {transfer_kernel, dim3(count, spread < 512 ? spread : 512), kRowThreads, {transfers}};
}

Launch<EmbedOp> embed(const EmbedOp& op) {
  return {embed_kernel, row_blocks(op.rows.count, op.width), kRowThreads, op};
}

Launch<NormalizeOp> normalize(const NormalizeOp& op) {
  return {normalize_kernel, dim3(op.rows), kRowThreads, op};
}

Launch<FinishOp> finish(const FinishOp& op) {
  return {finish_kernel, row_blocks(op.rows, op.width), kRowThreads, op};
}

Launch<CacheOp> cache(const CacheOp& op, Precision precision) {
  void (*kernel)(CacheOp) = cache_kernel<float>;
  if (precision == Precision::kBFloat16) kernel = cache_kernel<BFloat16>;
  return {kernel, row_blocks(op.rows.count, op.width), kRowThreads, op};
}

}  // namespace knnmt::cuda
