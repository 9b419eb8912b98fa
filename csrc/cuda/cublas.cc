#include "cuda/cublas.h"

#include <dlfcn.h>

#include "cuda/runtime.h"

namespace knnmt::cuda {
namespace {

CublasLt open_cublas(const std::vector<std::string>& paths) {
  void* library = nullptr;
  for (size_t i = 0; i < paths.size() && !library; ++i)
    library = dlopen(paths[i].c_str(), RTLD_NOW);
  CublasLt functions;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
    if (!function)
      throw DeviceError("Cannot load cuBLASLt. Install nvidia-cublas-cu12, or use the device cpu.");
  };
#define KNNMT_FIND(name) find(functions.name, "cublasLt" #name)
  KNNMT_FIND(GetStatusName);
  KNNMT_FIND(Create);
  KNNMT_FIND(Destroy);
  KNNMT_FIND(MatmulDescCreate);
  KNNMT_FIND(MatmulDescSetAttribute);
  KNNMT_FIND(MatmulDescDestroy);
  KNNMT_FIND(MatrixLayoutCreate);
  KNNMT_FIND(MatrixLayoutDestroy);
  KNNMT_FIND(MatmulPreferenceCreate);
  KNNMT_FIND(MatmulPreferenceSetAttribute);
  KNNMT_FIND(MatmulPreferenceDestroy);
  KNNMT_FIND(MatmulAlgoGetHeuristic);
  KNNMT_FIND(Matmul);
#undef KNNMT_FIND
  return functions;
}

}  // namespace

void CublasLt::check(Status status) const {
  if (status == kAllocationFailed) cuda::check(cudaErrorMemoryAllocation, "start cuBLASLt");
  if (status != kSuccess) {
    throw DeviceError(std::string("cuBLASLt failed with ") + GetStatusName(status) +
                      ". Update nvidia-cublas-cu12 and the driver, or use the device cpu.");
  }
}

const CublasLt& cublas(const std::vector<std::string>& paths) {
  static const CublasLt functions = open_cublas(paths);
  return functions;
}

}  // namespace knnmt::cuda
