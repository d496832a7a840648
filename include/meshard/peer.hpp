#pragma once

#include <concepts>
#include <cstddef>
#include <limits>

#include "meshard/dtype.hpp"

namespace meshard {

/// As a peer: that half of the call is left out, as at the edge of a grid. A receive from
/// nobody leaves its output as it is.
inline constexpr int kNobody = std::numeric_limits<int>::min();

/// For a receive or a probe: any other rank of the group, and any tag.
inline constexpr int kAnySource = kNobody + 1;
inline constexpr int kAnyTag = kNobody + 2;

/// The other end of a message, and its tag: `3`, `{3, 7}` or `{kAnySource, kAnyTag}`.
/// Tags are 0 or more. Other tags than 0, and the two wildcards, are for host memory.
struct Envelope {
  template <std::convertible_to<int> Rank>
  Envelope(const Rank& peer, int message_tag = 0)
      : rank(static_cast<int>(peer)), tag(message_tag) {}

  int rank;
  int tag;
};

/// A message that was received, or that is waiting.
struct MessageInfo {
  int source = kNobody;
  int tag = 0;
  /// In the records of a receive's output. From a probe it is in elements: for structs, in bytes.
  std::size_t count = 0;
  DType dtype = DType::bytes;
};

}  // namespace meshard
