#pragma once

#include <optional>
#include <string>

namespace meshard::detail {

struct ChosenGpu {
  int index = 0;  ///< As cudaSetDevice counts.
  int visible = 0;
  std::string name;
  std::string uuid;  ///< The same under any CUDA_VISIBLE_DEVICES.
};

/// Picks the GPU that was asked for, or else the one for this place among a machine's ranks, and
/// makes it current. Says what is missing if there is none.
ChosenGpu choose_gpu(std::optional<int> asked_for, int place);

}  // namespace meshard::detail
