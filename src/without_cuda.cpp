// Stands in for the GPU's part of each layer in a build without CUDA.

#include "comm/about.hpp"
#include "comm/gpu_backend.hpp"
#include "core/fail.hpp"
#include "kernels/launch.hpp"

namespace meshard {
namespace {

[[noreturn]] void refuse_cuda() {
  detail::fail(ErrorCode::unavailable,
               "CUDA was asked for, but this meshard was built without it; install the CUDA "
               "Toolkit and NCCL, and configure with -DMESHARD_CUDA=ON");
}

}  // namespace

std::shared_ptr<detail::AnyDevice> detail::gpu_holding(ConstView /*view*/,
                                                       std::string_view /*role*/) {
  refuse_cuda();
}

std::vector<std::string> detail::describe_gpus() { return {"none: this build has no CUDA"}; }

const kernels::Launcher& kernels::cuda_launcher() { refuse_cuda(); }

std::unique_ptr<detail::GpuBackend> detail::open_gpu(Runtime& /*runtime*/,
                                                     SetupChannel& /*everyone*/) {
  refuse_cuda();
}

}  // namespace meshard
