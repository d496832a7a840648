#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/text.hpp"
#include "meshard/mesh.hpp"

namespace meshard::detail {

/// Numbers that tell the stages of a pipeline apart, and are the same on all ranks of a stage.
class StageKeys {
 public:
  /// For this rank's next model. Models on the same ranks get different keys, by their order.
  std::uint64_t next(const Mesh& mesh) {
    std::vector<int> ranks = mesh.ranks();
    std::ranges::sort(ranks);
    const std::uint64_t key = fingerprint(join(ranks));
    seen_.push_back(key);
    return key + std::ranges::count(seen_, key);
  }

 private:
  std::vector<std::uint64_t> seen_;
};

}  // namespace meshard::detail
