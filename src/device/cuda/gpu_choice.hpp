#pragma once

#include <optional>
#include <string>
#include <vector>

namespace meshard::detail {

/// "12.4", from CUDA's 12040.
std::string describe_cuda_version(int version);

/// A line for each GPU that this process sees, or one that says why there is none.
std::vector<std::string> list_gpus();

struct ChosenGpu {
  int index = 0;  ///< As cudaSetDevice counts.
  int visible = 0;
  int generation = 0;  ///< The major number of its compute capability.
  std::string name;
  std::string uuid;  ///< The same under any CUDA_VISIBLE_DEVICES.
};

/// Picks the GPU that was asked for, or else the one for this place among a machine's ranks, and
/// makes it current. Says what is missing if there is none.
ChosenGpu choose_gpu(std::optional<int> asked_for, int place);

}  // namespace meshard::detail
