#include "device/cuda/gpu_choice.hpp"

#include <cstdlib>

#include "core/text.hpp"
#include "device/cuda/check.hpp"

namespace meshard::detail {
namespace {

std::string describe_visibility() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list == nullptr ? "" : fmt::format(" with CUDA_VISIBLE_DEVICES=\"{}\"", list);
}

std::string why_no_gpu(cudaError_t status) {
  int driver = 0;
  static_cast<void>(cudaDriverGetVersion(&driver));
  const std::string reported = take_error(status);
  if (status == cudaErrorStubLibrary || (status == cudaErrorInsufficientDriver && driver == 0)) {
    return "there is no NVIDIA driver on this machine, or this container cannot see it";
  }
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver supports CUDA {}, but meshard was built with {}",
                       describe_cuda_version(driver), describe_cuda_version(CUDART_VERSION));
  }
  if (status == cudaErrorNoDevice || status == cudaSuccess) {
    return "it sees no GPU" + describe_visibility();
  }
  return "CUDA does not start: " + reported;
}

}  // namespace

std::string describe_cuda_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::vector<std::string> list_gpus() {
  int visible = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&visible);
      status != cudaSuccess || visible == 0) {
    return {"none: " + why_no_gpu(status)};
  }
  std::vector<std::string> lines;
  for (int index = 0; index < visible; ++index) {
    cudaDeviceProp gpu{};
    check_cuda(cudaGetDeviceProperties(&gpu, index), "cudaGetDeviceProperties");
    lines.push_back(fmt::format("GPU {}: {}, {}, compute capability {}.{}", index, gpu.name,
                                describe_bytes(gpu.totalGlobalMem), gpu.major, gpu.minor));
  }
  return lines;
}

ChosenGpu choose_gpu(std::optional<int> asked_for, int place) {
  int visible = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&visible);
      status != cudaSuccess || visible == 0) {
    fail(ErrorCode::unavailable, "{}", why_no_gpu(status));
  }
  // A launcher that shows each rank its own GPU makes this 0 on all of them.
  const int index = asked_for.value_or(place % visible);
  if (index < 0 || index >= visible) {
    refuse("GPU {} was chosen (MESHARD_GPU), but it sees {}{}", index, counted(visible, "GPU"),
           describe_visibility());
  }
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  check_cuda(cudaSetDevice(index), "cudaSetDevice");
  return {.index = index,
          .visible = visible,
          .generation = properties.major,
          .name = properties.name,
          .uuid = std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes))};
}

}  // namespace meshard::detail
