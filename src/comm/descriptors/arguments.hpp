#pragma once

#include <vector>

#include "comm/descriptors/call.hpp"
#include "meshard/records.hpp"

namespace meshard::detail {

/// The lengths of uneven slices, as the caller gave them.
struct UnevenCounts {
  Counts of_input{};
  Counts of_output{};
  /// The elements of one of the records that those count.
  std::size_t input_record = 1;
  std::size_t output_record = 1;
};

/// The numbers that check_arguments may write for one call.
constexpr std::size_t starts_needed(std::size_t members) { return 2 * ((2 * members) + 1); }

/// Refuses arguments that make no sense for member `rank` of a group of `size`, and empties the
/// views that this member does not use. For uneven slices, it writes their start indices to
/// `starts`, which must hold starts_needed(size) numbers, and points the call at them.
void check_arguments(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                     int rank, int size);

}  // namespace meshard::detail
