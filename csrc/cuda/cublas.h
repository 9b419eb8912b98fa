// The part of cuBLASLt that we call, which is the same in CUDA 12 and 13.
//
// The library is opened at run time, from the wheel that Faiss brings or from the system. So the
// build needs only nvcc, and the module loads where there is no cuBLAS.
#pragma once

#include <cuda_runtime.h>
#include <library_types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace knnmt::cuda {

struct CublasLt {
  using Status = int;
  using Object = void*;

  static constexpr Status kSuccess = 0, kAllocationFailed = 3;
  static constexpr int kCompute32F = 68, kTranspose = 1;
  static constexpr int kRelu = 2, kBias = 4;  // epilogues, which may be added
  static constexpr int kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8;  // attributes of a product
  static constexpr int kMaxWorkspace = 1, kMinAlignmentOfA = 5;  // preferences; B, C and D follow

  struct Choice {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    Status state;
    float waves;
    int reserved[4];
  };

  // Each is the library's function of this name, after "cublasLt".
  const char* (*GetStatusName)(Status);
  Status (*Create)(Object*);
  Status (*Destroy)(Object);
  Status (*MatmulDescCreate)(Object*, int compute_type, cudaDataType scale_type);
  Status (*MatmulDescSetAttribute)(Object, int attribute, const void* value, size_t bytes);
  Status (*MatmulDescDestroy)(Object);
  Status (*MatrixLayoutCreate)(Object*, cudaDataType, uint64_t rows, uint64_t columns,
                               int64_t stride);
  Status (*MatrixLayoutDestroy)(Object);
  Status (*MatmulPreferenceCreate)(Object*);
  Status (*MatmulPreferenceSetAttribute)(Object, int attribute, const void* value, size_t bytes);
  Status (*MatmulPreferenceDestroy)(Object);
  Status (*MatmulAlgoGetHeuristic)(Object handle, Object product, Object a, Object b, Object c,
                                   Object d, Object preference, int wanted, Choice* choices,
                                   int* found);
  Status (*Matmul)(Object handle, Object product, const void* alpha, const void* a, Object a_layout,
                   const void* b, Object b_layout, const void* beta, const void* c, Object c_layout,
                   void* d, Object d_layout, const void* algorithm, void* workspace,
                   size_t workspace_bytes, cudaStream_t);

  void check(Status status) const;
};

// The first call opens the first of `paths` that loads.
const CublasLt& cublas(const std::vector<std::string>& paths = {});

}  // namespace knnmt::cuda
