#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/algorithms/gpu/gpu_context.hpp"
#include "device/capture.hpp"

namespace meshard::detail {

class GroupState;

/// The calls of a CUDA graph. The ranks have compared each of them during the capture. At a launch,
/// a group's first collective stands for all of them, so a launch costs the host one call for each
/// group. Sends and receives, which concern only two members, are tracked one by one.
class CapturedCalls {
 public:
  static CapturedCalls& of(Capture& capture);

  void add(GroupState& group, const TrackedCall& call);

  /// Numbers and records the calls for one more launch. They are valid until the next.
  std::span<const ReplayedCall> replay(std::string_view subject);

  /// Tells the groups' other members that this rank's launch was refused.
  void announce_refusal(const Error& error) const;

 private:
  struct Tracked {
    std::shared_ptr<GroupState> group;
    TrackedCall call;
    /// Those of the other collectives that the call stands for.
    std::uint64_t more_calls = 0;
    std::uint64_t more_bytes = 0;
  };

  std::vector<Tracked> tracked_;
  std::vector<ReplayedCall> replayed_;
};

}  // namespace meshard::detail
