#pragma once

#include <limits>

namespace meshard {

/// As a peer: that half of the call is left out, as at the edge of a grid. A receive from
/// nobody leaves its output as it is.
inline constexpr int kNobody = std::numeric_limits<int>::min();

}  // namespace meshard
