#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

namespace meshard {

/// What one rank has done in a group so far, with the calls that tensors, models and checkpoints
/// make there.
struct Counters {
  std::uint64_t calls = 0;
  std::uint64_t bytes = 0;  ///< Of the larger of each call's two buffers.

  /// How long finished calls stood still for other ranks, whether the caller was blocked or they
  /// were enqueued. Waits of a few microseconds are not seen. A GPU cannot tell waiting from
  /// moving data, so there it is the calls' whole time. By default, a GPU's calls are timed only
  /// after the group's first counters() or lateness(): see ContextOptions::gpu_timing.
  std::chrono::duration<double> time_waited{};
};

/// Who came last to a group's recent calls.
struct Lateness {
  /// By rank in the group: in how many calls it came last, and kept another rank waiting.
  std::vector<std::uint64_t> times_last;

  /// The rank in the group with the most, or nothing if no rank has kept another waiting.
  std::optional<int> most_often_last;
};

}  // namespace meshard
