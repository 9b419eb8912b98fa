// Matrix products on packed weights, with bias, activation and residual fused in.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/math.h"

namespace knnmt::cpu {
namespace {

// A tile's sums fill the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;
// Rows go in blocks that stay in the L2 cache while the weights stream past.
constexpr int kBlockBytes = 160 * 1024;

// Finishes `sums` [rows][Vectors], the outputs from `column` on.
template <int Vectors, class Sum>
void write_out(const Product& given, int row, int rows, int column, const Sum* sums) {
  const Product p = given;  // a copy cannot alias the output
  KNNMT_UNROLL for (int v = 0; v < Vectors; ++v) {
    const int first = column + v * kLanes, count = p.outputs - first;
    if (count <= 0) return;
    const Floats bias = load(p.bias + first);
    for (int r = 0; r < rows; ++r) {
      Floats x;
      if constexpr (__is_same(Sum, Ints)) {
        const RowScale own = p.row_scales[row + r];
        x = fma(splat(-own.zero), load(p.column_sums + first), to_floats(sums[r * Vectors + v]));
        x = fma(x, own.scale * load(p.column_scales + first), bias);
      } else {
        x = sums[r * Vectors + v] + bias;
      }
      if (p.activation != Activation::kNone) x = activate(p.activation, x);
      float* output = p.output + size_t(row + r) * p.outputs + first;
      if (p.write == Write::kAdd) x += load(output, count);
      if (p.write == Write::kMultiply) x *= load(output, count);
      store(output, x, count);
    }
  }
}

// Where a tile's vectors begin in weights with `bytes` to an output.
struct TileWeights {
  const char* vectors[kTileVectors];

  KNNMT_INLINE TileWeights(const Product& p, int column, size_t bytes) {
    KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int first = column + v * kLanes;
      vectors[v] = static_cast<const char*>(p.weights) + first / kPanel * kPanel * bytes +
                   first % kPanel * 4;
    }
  }

  // A step is one input of float weights, or four of int8 ones.
  template <class Vector>
  KNNMT_INLINE Vector at(size_t step, int v) const {
    if constexpr (kTileColumns <= kPanel)
      return load_as<Vector>(vectors[0] + step * 4 * kPanel + v * sizeof(Vector));
    return load_as<Vector>(vectors[v] + step * 4 * kPanel);
  }
};

// Each tile fetches a quarter of the next columns' weights, so the first four rows of tiles hide
// the wait for memory.
KNNMT_INLINE void prefetch_step(uintptr_t ahead, size_t step) {
  KNNMT_UNROLL for (int i = 0; i < kTileColumns; i += kPanel) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + step * kTileColumns + i * 4), 0, 2);
  }
}

struct FloatTile {
  static constexpr int kElementBytes = 4;

  template <int Rows>
  static void run(const Product& p, int row, int column, uintptr_t ahead) {
    const size_t depth = p.depth;
    const float* input = static_cast<const float*>(p.input) + row * depth;
    const TileWeights weights(p, column, 4 * depth);
    Floats sums[Rows][kTileVectors] = {};
    for (size_t k = 0; k < depth; ++k) {
      if (k % 4 == 0) prefetch_step(ahead, k);
      KNNMT_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x = splat(input[r * depth + k]);
        KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          sums[r][v] = fma(x, weights.at<Floats>(k, v), sums[r][v]);
        }
      }
    }
    Floats done[Rows * kTileVectors];
    KNNMT_UNROLL for (int r = 0; r < Rows; ++r) {
      KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) done[r * kTileVectors + v] = sums[r][v];
    }
    write_out<kTileVectors>(p, row, Rows, column, done);
  }
};

struct Int8Tile {
  static constexpr int kElementBytes = 1;

  template <int Rows>
  static void run(const Product& p, int row, int column, uintptr_t ahead) {
    const size_t depth = p.depth;
    const uint8_t* input = static_cast<const uint8_t*>(p.input) + row * depth;
    const TileWeights weights(p, column, depth);
    const auto quad = [&](int r, size_t step) {
      return Ints{} + load_as<int32_t>(input + r * depth + step * 4);
    };
    Ints done[Rows * kTileVectors];
#ifdef KNNMT_AVX512VNNI_KERNELS
    Ints sums[Rows][kTileVectors] = {};
    for (size_t run = 0; run < depth / 4; run += 4) {
      prefetch_step(ahead, run);
      KNNMT_UNROLL for (int step = 0; step < 4; ++step) {
        Ints w[kTileVectors];
        KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = weights.at<Ints>(run + step, v);
        KNNMT_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints x = quad(r, run + step);
          KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = add_quads(sums[r][v], x, w[v]);
            pin(sums[r][v]);
          }
        }
      }
    }
    KNNMT_UNROLL for (int r = 0; r < Rows; ++r) {
      KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) done[r * kTileVectors + v] = sums[r][v];
    }
#else
    // Without a four-way product, widening costs as much as multiplying, so it is done once a run.
    // A run's weights take eight registers, and the 32-bit sums wait in the L1 cache.
    KNNMT_UNROLL for (int i = 0; i < Rows * kTileVectors; ++i) done[i] = Ints{};
    for (size_t run = 0; run < depth / 4; run += 4) {
      prefetch_step(ahead, run);
      Ints w[4][kTileVectors];
      KNNMT_UNROLL for (int i = 0; i < 4 * kTileVectors; ++i) {
        pin(w[i / kTileVectors][i % kTileVectors] =
                weights.at<Ints>(run + i / kTileVectors, i % kTileVectors));
      }
      KNNMT_UNROLL for (int r = 0; r < Rows; ++r) {
        Shorts partial[kTileVectors] = {};
        KNNMT_UNROLL for (int step = 0; step < 4; ++step) {
          const Ints x = quad(r, run + step);
          KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            pin(partial[v] += multiply_pairs(x, w[step][v]));
          }
        }
        KNNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          done[r * kTileVectors + v] += add_pairs(partial[v]);
        }
        asm("" : : "r"(done) : "memory");
      }
    }
#endif
    write_out<kTileVectors>(p, row, Rows, column, done);
  }
};

template <class Tile, int Rows = kTileRows>
KNNMT_INLINE void run_tile(const Product& p, int row, int rows, int column, uintptr_t ahead) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return run_tile<Tile, Rows - 1>(p, row, rows, column, ahead);
  }
  Tile::template run<Rows>(p, row, column, ahead);
}

template <class Tile>
void multiply(const Product& p, int first, int last) {
  const size_t row_bytes = size_t(p.depth) * Tile::kElementBytes;
  const size_t tile_bytes = row_bytes * kTileColumns;
  const int block = (kBlockBytes / row_bytes / kTileRows + 8) * kTileRows;
  for (int top = 0; top < p.rows; top += block) {
    const int bottom = min(top + block, p.rows);
    for (int column = first; column < min(last, p.outputs); column += kTileColumns) {
      const uintptr_t next =
          reinterpret_cast<uintptr_t>(p.weights) + column * row_bytes + tile_bytes;
      for (int row = top, tile = 0; row < bottom; row += kTileRows, ++tile) {
        const int rows = min(kTileRows, bottom - row);
        for (int r = 0; r < rows; ++r) {
          const float* output = p.output + size_t(row + r) * p.outputs;
          for (int i = column; i < min(column + kTileColumns, p.outputs); i += kPanel)
            __builtin_prefetch(output + i, 1);
        }
        run_tile<Tile>(p, row, rows, column, next + min(tile, 3) * (tile_bytes / 4));
      }
    }
  }
}

}  // namespace
}  // namespace knnmt::cpu
