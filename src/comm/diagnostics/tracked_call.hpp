#pragma once

#include <memory>
#include <vector>

#include "comm/descriptors/call.hpp"

namespace meshard::detail {

struct Record;

/// A call on its way through a backend: the descriptor, and what diagnostics keep about it.
/// Backends hand only the descriptor to their algorithms.
struct TrackedCall : Call {
  // With a constexpr constructor, GCC would first clear the whole struct with `rep stos`, which is
  // slow to start.
  TrackedCall() {}  // NOLINT(modernize-use-equals-default)
  explicit TrackedCall(const Call& call, const CallSite& origin = {}) : Call(call), site(origin) {}

  CallSite site{};
  /// Whether the application made this call in its non-blocking form. On a GPU, such a send or
  /// receive may be held back, to be launched in one NCCL group with later ones.
  bool is_request = false;
  /// 0 for a call that runs by itself, and kCapturing while it is captured into a CUDA graph. For a
  /// launch of that graph, it is a hash of the captured calls that this one stands for.
  std::uint64_t graph = 0;
  static constexpr std::uint64_t kCapturing = 1;
  Record* record = nullptr;  ///< The call's entry in the flight recorder.
  /// Owns the descriptor's `input_starts` and `output_starts` while the call is enqueued.
  std::shared_ptr<const std::vector<std::size_t>> kept_starts{};
  /// The same for its `custom` or its `neighbors`.
  std::shared_ptr<const void> kept_work{};
  /// Keeps the group's resources while the call is enqueued, even if its last handle is dropped.
  std::shared_ptr<void> kept_group{};
};

}  // namespace meshard::detail
