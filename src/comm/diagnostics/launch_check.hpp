#pragma once

#include <span>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/tracked_call.hpp"

namespace meshard::detail {

/// For MESHARD_CHECK. Waits until the other ranks have reached these GPU calls, and throws on all
/// of them if their calls differ. `calls` is one collective, or point-to-point calls that are
/// launched together.
void compare_before_launch(std::span<const TrackedCall> calls, const Members& members,
                           Bootstrap& setup);

}  // namespace meshard::detail
