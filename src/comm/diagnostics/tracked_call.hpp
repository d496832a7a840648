#pragma once

#include <memory>
#include <vector>

#include "comm/descriptors/call.hpp"

namespace meshard::detail {

struct Record;

/// A call on its way through a backend: the descriptor, and what diagnostics keep about it.
/// Backends hand only the descriptor to their algorithms.
struct TrackedCall : Call {
  CallSite site{};
  Record* record = nullptr;  ///< The call's entry in the flight recorder.
  /// Owns the descriptor's `input_starts` and `output_starts` while the call is enqueued.
  std::shared_ptr<const std::vector<std::size_t>> kept_starts{};
};

}  // namespace meshard::detail
