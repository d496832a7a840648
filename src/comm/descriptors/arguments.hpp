#pragma once

#include <span>
#include <vector>

#include "comm/descriptors/call.hpp"

namespace meshard::detail {

/// The lengths of uneven slices, as the caller gave them.
struct UnevenCounts {
  std::span<const std::size_t> of_input{};
  std::span<const std::size_t> of_output{};
};

/// Refuses arguments that make no sense for member `rank` of a group of `size`, and empties the
/// views that this member does not use. For uneven slices, it writes their start indices to
/// `starts`, which must hold 2 * (size + 1) numbers, and points the call at them.
void check_arguments(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                     int rank, int size);

}  // namespace meshard::detail
