// Stands in for all code that needs CUDA or NCCL, in a build without them.

#include "comm/algorithms/gpu/gpu_context.hpp"
#include "comm/api/cuda_streams.hpp"
#include "comm/bootstrap/build_info.hpp"
#include "kernels/without_cuda.hpp"

namespace meshard {

std::vector<std::string> detail::describe_gpus() { return {"none: this build has no CUDA"}; }

std::unique_ptr<detail::GpuContext> detail::open_gpu(const RankServices& /*services*/,
                                                     Bootstrap& /*everyone*/) {
  refuse_cuda();
}

Stream detail::wrap_cuda_stream(const Context& /*context*/, void* /*stream*/,
                                const std::string& /*name*/) {
  refuse_cuda();
}

void* detail::native_cuda_stream(const Stream& /*stream*/) { refuse_cuda(); }

}  // namespace meshard
