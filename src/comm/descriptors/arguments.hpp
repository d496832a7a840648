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

/// Refuses arguments that make no sense for this rank of a group, and empties the views that it
/// has no use for. For uneven slices, it points the call to their starts, which it puts in
/// `starts`.
void check_arguments(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                     int rank, int size);

}  // namespace meshard::detail
