// Stands in for the GPU and its kernels in a build without CUDA.

#include "kernels/without_cuda.hpp"

#include "kernels/launch.hpp"

namespace meshard {

std::shared_ptr<detail::AnyDevice> detail::gpu_of(ConstView /*view*/, std::string_view /*role*/) {
  refuse_cuda();
}

const kernels::Launcher& kernels::cuda_launcher() { detail::refuse_cuda(); }

}  // namespace meshard
