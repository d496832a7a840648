#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "meshard/fsdp_options.hpp"

namespace meshard::detail {

/// What a bucket's shard gradient holds.
enum class GradContent : std::uint8_t { sum, term, divided_term };

/// All that the host knows of a model between two phases, and that decides which work the next
/// phase enqueues. A CUDA graph is right only for the state in which it was captured.
struct StepState {
  struct Settings {
    bool operator==(const Settings&) const = default;

    std::vector<bool> trainable;
    double divisor = 1;
  };

  /// The members of these names in Model, Reducer, ShardSums and GradCheck.
  struct Gradients {
    bool operator==(const Gradients&) const = default;

    std::optional<int> unreduced;
    std::vector<bool> has_local;
    std::vector<bool> used;
    std::vector<bool> is_shared_sum;
    std::vector<GradContent> contents;
    std::vector<bool> nonzero;
    bool is_current = false;
    bool has_joint_verdict = false;
  };

  Settings settings;
  GradSync sync = GradSync::all;
  Gradients gradients;
};

}  // namespace meshard::detail
