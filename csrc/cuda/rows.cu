// Kernels that treat each row by itself: copies, embeddings, norms and activations.
#include "cuda/layer.cuh"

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
  const Transfer transfer = op.transfers[blockIdx.x];  // the host wrote it
  follow_earlier_kernels();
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
  follow_earlier_kernels();
  const Row& row = op.rows.data[blockIdx.x];
  const size_t token = row.token < op.vocabulary ? row.token : op.unknown, width = op.width;
  const float* position = op.positions ? op.positions + row.position * width : nullptr;
  for_own_columns(op.width, [&](int i) {
    const float value = op.table[token * width + i] * op.scale;
    op.output[blockIdx.x * width + i] = position ? value + position[i] : value;
  });
}

// A warp for each row, which it holds in registers up to a width of 1,024.
template <int Size>
__global__ void normalize_kernel(NormalizeOp op) {
  constexpr int kHeld = 8;
  follow_earlier_kernels();
  const size_t row = warp_in_grid(), first = row * op.norm.width;
  if (row >= size_t(op.rows)) return;
  const auto column = [](int i) { return (i * kWarp + lane()) * Size; };
  struct Terms {
    Vector<float, Size> input;
    Vector<BFloat16, Size> addend;
  };
  const auto read = [&](int i) {
    Terms terms{};
    const bool inside = column(i) < op.norm.width;
    if (inside) terms.input = load<Size>(op.input + first + column(i));
    if (inside && op.addend) terms.addend = load<Size>(op.addend + first + column(i));
    return terms;
  };
  const auto sum = [](Terms terms) {
#pragma unroll
    for (int j = 0; j < Size; ++j) terms.input.values[j] += terms.addend.wide(j);
    return terms.input;
  };
  Terms held[kHeld];  // every load is under way before the first is used
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = read(i);
#pragma unroll
  for (Terms& terms : held) terms.input = sum(terms);
  const auto for_parts = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) < op.norm.width) visit(column(i), held[i].input);
    }
    for (int i = kHeld; column(i) < op.norm.width; ++i) visit(column(i), sum(read(i)));
  };
  const RowNorm norm = RowNorm::of(op.norm, for_parts);
  for_parts([&](int column, Vector<float, Size> part) {
    part = norm.apply(op.norm, column, part);
    if (op.output) store(op.output + first + column, part);
    put(op.packed, row, column, part);
  });
  put_padding(op.packed, row, lane(), kWarp);
}

__global__ void finish_kernel(FinishOp op) {
  follow_earlier_kernels();
  const size_t row = blockIdx.x;
  float* output = op.output + row * op.width;
  for_own_columns(op.width, [&](int i) {
    const float old = op.write == Write::kStore ? 0 : output[i];
    const float product = op.product[row * op.product_stride + i];
    const float value = written(op.write, old, activate(op.activation, product));
    if (!op.packed.data) output[i] = value;
    put<1>(op.packed, row, i, {value});
  });
  if (blockIdx.y == 0) put_padding(op.packed, row, threadIdx.x, kRowThreads);
}

template <class Element, int Size>
__global__ void cache_kernel(StoreOp both) {
  follow_earlier_kernels();
  const CacheOp& op = both.cache;
  const size_t first = size_t(blockIdx.x) * op.input_stride;
  Element* entry = static_cast<Element*>(op.cache.pool) +
                   op.rows.data[blockIdx.x].entry * op.cache.stride + op.cache.offset;
  for_own_columns(op.width / Size, [&](int i) {
    store(entry + i * Size, convert<Element>(load<Size>(both.input, first + i * Size)));
  });
}

template <int Size>
Launch<StoreOp> cache_by(const StoreOp& op, Precision precision) {
  void (*kernel)(StoreOp) = cache_kernel<float, Size>;
  if (precision == Precision::kBFloat16) kernel = cache_kernel<BFloat16, Size>;
  return {kernel, row_blocks(op.cache.rows.count, op.cache.width / Size), kRowThreads, op,
          Start::kEarly};
}

}  // namespace

bool kernels_start_early() {
  static const bool supported = [] {
    cudaFuncAttributes built{};
    // Graphs hold early starts from CUDA 12.3 on.
    return CUDART_VERSION >= 12030 && cudaFuncGetAttributes(&built, embed_kernel) == cudaSuccess &&
           built.ptxVersion >= 90;
  }();
  return supported;
}

Launch<TransferOp> transfer(const Transfer* transfers, int count, size_t most_bytes) {
  // Each word crosses the bus by itself, so many must be under way at once.
  const unsigned spread = pieces(most_bytes + 1, 8 * kRowThreads);
  return {transfer_kernel,
          dim3(count, spread < 512 ? spread : 512),
          kRowThreads,
          {transfers},
          Start::kEarly};
}

Launch<EmbedOp> embed(const EmbedOp& op) {
  return {embed_kernel, row_blocks(op.rows.count, op.width), kRowThreads, op, Start::kEarly};
}

Launch<NormalizeOp> normalize(const NormalizeOp& op) {
  void (*kernel)(NormalizeOp) = normalize_kernel<4>;
  if (op.norm.width % 4) kernel = normalize_kernel<1>;
  return {kernel, dim3(pieces(op.rows, kRowThreads / kWarp)), kRowThreads, op, Start::kEarly};
}

Launch<FinishOp> finish(const FinishOp& op) {
  return {finish_kernel, row_blocks(op.rows, op.width), kRowThreads, op, Start::kEarly};
}

Launch<StoreOp> cache(const StoreOp& op, Precision precision) {
  const CacheOp& own = op.cache;
  const bool aligned =
      (own.width | own.input_stride | own.cache.stride | own.cache.offset) % 8 == 0;
  return aligned ? cache_by<8>(op, precision) : cache_by<1>(op, precision);
}

}  // namespace knnmt::cuda
