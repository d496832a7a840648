#pragma once

#include <memory>
#include <span>
#include <vector>

#include "fsdp/skipped_steps.hpp"

namespace meshard::detail {

/// What a norm of several models needs: one numbering of all their parameters' names, and room for
/// the weights that several stages may share, as the first and last stage of a pipeline do.
///
/// A name and shape that two stages have is only a hint, since stages may each number their layers
/// from 0. So each stage's sum of squares for it is kept apart, and equal ones count once.
struct JointNorm {
  static constexpr int kNotShared = -1;

  struct Member {
    const ModelSpec* spec;
    std::uint64_t stage;  ///< From StageKeys. Only models of different stages can share a weight.
  };

  struct Param {
    std::int32_t id = 0;
    int sum = kNotShared;  ///< Its index in `sums`.
  };

  /// Collective over the group, and blocking. Takes this rank's models.
  JointNorm(Communicator& group, std::span<const Member> models);

  std::int64_t id = 0;  ///< Above 0. It stands for the models of all ranks.
  ParamNames names;
  std::vector<std::vector<Param>> params;  ///< By model of this rank's.
  /// f64: the measure of all other parameters, and then a row for each shared name.
  std::shared_ptr<Allocation> sums;
  std::size_t row_width = 0;            ///< The most stages that have one name.
  std::shared_ptr<Allocation> culprit;  ///< One i32.
};

}  // namespace meshard::detail
