#include "kernels/cuda/loading.hpp"

#include <vector>

#include "device/cuda/check.hpp"

namespace meshard::kernels::cuda {
namespace {

std::vector<cudaError_t (*)()>& listed_kernels() {
  static std::vector<cudaError_t (*)()> loaders;
  return loaders;
}

}  // namespace

bool list_kernel(cudaError_t (*load)()) {
  listed_kernels().push_back(load);
  return true;
}

void preload() {
  for (const auto load : listed_kernels()) {
    const cudaError_t status = load();
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion) {
      detail::fail(ErrorCode::unavailable,
                   "meshard was not built for its GPU: {}; add the GPU's architecture to "
                   "CMAKE_CUDA_ARCHITECTURES",
                   detail::take_error(status));
    }
    detail::check_cuda(status, "loading meshard's kernels");
  }
}

void check_launch(cudaError_t status, const char* kernel) {
  if (status != cudaSuccess) {
    detail::check_cuda(status, fmt::format("launching the kernel {}", kernel));
  }
}

}  // namespace meshard::kernels::cuda
