#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace meshard::detail {

/// Also clears the error, which the application's next cudaGetLastError would take for its own.
inline std::string take_error(cudaError_t status) {
  static_cast<void>(cudaGetLastError());
  return fmt::format("{} ({})", cudaGetErrorString(status), cudaGetErrorName(status));
}

inline void check_cuda(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::out_of_memory : ErrorCode::cuda,
       "{} failed: {}", call, take_error(status));
}

/// The answer of cudaEventQuery or cudaStreamQuery.
inline bool is_done(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check_cuda(status, "work on the GPU");
  return true;
}

/// Makes a GPU current on this thread, and then the thread's own again.
class OnGpu {
 public:
  explicit OnGpu(int gpu) : gpu_(gpu) {
    check_cuda(cudaGetDevice(&before_), "cudaGetDevice");
    if (before_ != gpu_) check_cuda(cudaSetDevice(gpu_), "cudaSetDevice");
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() {
    if (before_ != gpu_) static_cast<void>(cudaSetDevice(before_));
  }

 private:
  int gpu_;
  int before_ = 0;
};

}  // namespace meshard::detail
