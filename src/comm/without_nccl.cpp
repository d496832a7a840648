// Stands in for nccl/ in a build without CUDA.

#include "comm/about.hpp"
#include "comm/gpu_backend.hpp"
#include "kernels/without_cuda.hpp"

namespace meshard {

std::vector<std::string> detail::describe_gpus() { return {"none: this build has no CUDA"}; }

std::unique_ptr<detail::GpuBackend> detail::open_gpu(Runtime& /*runtime*/,
                                                     SetupChannel& /*everyone*/) {
  refuse_cuda();
}

Stream detail::wrap_cuda_stream(const Context& /*context*/, void* /*stream*/,
                                const std::string& /*name*/) {
  refuse_cuda();
}

void* detail::native_cuda_stream(const Stream& /*stream*/) { refuse_cuda(); }

}  // namespace meshard
