// cuBLASLt in plain loops, for D = A^T * B + beta * C, perhaps with a bias and a ReLU, in
// column-major order.
#include <cuda_runtime.h>
#include <library_types.h>

#include <map>
#include <numeric>

#include "backend/numbers.h"

namespace {

constexpr int kNotSupported = 15;

using Attributes = std::map<int, uint64_t>;

struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t stride;

  bool is_aligned(const void* data) const {
    return emulator::is_on_device(data) && uint64_t(stride) >= rows &&
           (uintptr_t(data) | stride * (type == CUDA_R_32F ? 4 : 2)) % 16 == 0;
  }
};

template <class T, class... Values>
int create(T** object, Values... values) {
  *object = new T{values...};
  return 0;
}

int destroy(const auto* object) {
  delete object;
  return 0;
}

int set(Attributes* attributes, int attribute, const void* value, size_t bytes) {
  std::memcpy(&(*attributes)[attribute], value, bytes);
  return 0;
}

template <class Element>
float dot(const void* a, size_t a_first, const void* b, size_t b_first, size_t depth) {
  const Element *x = static_cast<const Element*>(a) + a_first,
                *y = static_cast<const Element*>(b) + b_first;
  float sums[8] = {};
  for (size_t i = 0; i < depth; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += knnmt::widen(x[i + j]) * knnmt::widen(y[i + j]);
  }
  return std::accumulate(sums, sums + 8, 0.f);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* cublasLtGetStatusName(int) { return "CUBLAS_STATUS_NOT_SUPPORTED"; }
int cublasLtCreate(Attributes** handle) { return create(handle); }
int cublasLtDestroy(Attributes* handle) { return destroy(handle); }
int cublasLtMatmulDescCreate(Attributes** product, int, cudaDataType) { return create(product); }
int cublasLtMatmulDescDestroy(Attributes* product) { return destroy(product); }
int cublasLtMatmulPreferenceCreate(Attributes** preference) { return create(preference); }
int cublasLtMatmulPreferenceDestroy(Attributes* preference) { return destroy(preference); }
int cublasLtMatrixLayoutDestroy(void* layout) { return destroy(static_cast<Layout*>(layout)); }

int cublasLtMatrixLayoutCreate(void** layout, cudaDataType type, uint64_t rows, uint64_t columns,
                               int64_t stride) {
  return create(reinterpret_cast<Layout**>(layout), type, rows, columns, stride);
}

int cublasLtMatmulDescSetAttribute(Attributes* own, int name, const void* value, size_t bytes) {
  return set(own, name, value, bytes);
}

int cublasLtMatmulPreferenceSetAttribute(Attributes* own, int name, const void* value,
                                         size_t bytes) {
  return set(own, name, value, bytes);
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, const Attributes* product, const float* alpha, const void* a_data,
                   const void* a_layout, const void* b_data, const void* b_layout,
                   const float* beta, const float* c_data, const void* c_layout, void* d_data,
                   const void* d_layout, const void*, void*, size_t, cudaStream_t stream) {
  const Layout a = *static_cast<const Layout*>(a_layout), b = *static_cast<const Layout*>(b_layout),
               d = *static_cast<const Layout*>(d_layout);
  Attributes others = *product;
  const auto take = [&](int name) {
    return others.contains(name) ? others.extract(name).mapped() : 0;
  };
  const uint64_t transposes = take(3), epilogue = take(7);
  const auto* bias = reinterpret_cast<const void*>(take(8));  // in D's type
  const bool rectifies = epilogue & 2, biased = epilogue & 4, narrows = d.type != CUDA_R_32F;
  if (!others.empty() || transposes != 1 || epilogue & ~6 || (biased && !d.is_aligned(bias)) ||
      a.type != b.type || (narrows && (d.type != a.type || *beta)) || a.rows != b.rows ||
      a.rows % 8 || a.columns != d.rows || b.columns != d.columns || c_layout != d_layout ||
      !a.is_aligned(a_data) || !b.is_aligned(b_data) || !d.is_aligned(d_data))
    return kNotSupported;
  const auto multiply = a.type == CUDA_R_32F ? dot<float> : dot<knnmt::BFloat16>;
  emulator::enqueue(stream, [=, alpha = *alpha, beta = *beta] {
    for (size_t row = 0; row < d.rows; ++row) {
      for (size_t column = 0; column < d.columns; ++column) {
        const size_t at = column * d.stride + row;
        float sum = alpha * multiply(a_data, row * a.stride, b_data, column * b.stride, a.rows) +
                    (beta ? beta * c_data[at] : 0);
        if (biased) {
          sum += narrows ? knnmt::widen(static_cast<const knnmt::BFloat16*>(bias)[row])
                         : static_cast<const float*>(bias)[row];
        }
        if (rectifies) sum = std::max(sum, 0.f);
        if (narrows) {
          static_cast<knnmt::BFloat16*>(d_data)[at] = knnmt::narrow<knnmt::BFloat16>(sum);
        } else {
          static_cast<float*>(d_data)[at] = sum;
        }
      }
    }
  });
  return 0;
}
}
#pragma GCC visibility pop
