#pragma once

#include <string_view>

#include "comm/descriptors/slices.hpp"
#include "meshard/records.hpp"

// Checks the counts and displacements of one view.

namespace meshard::detail {

/// Refuses a list of another length than `size`, or with a count that no memory holds.
void check_counts(const Counts& counts, std::string_view role, std::size_t size,
                  std::size_t record_size = 1);

/// Refuses counts that do not give each of `size` members a slice of the view. It writes up to
/// 2 * size + 1 numbers for Slices::listed. `role` names the view in errors.
void list_slices(const Counts& counts, std::size_t record_size, ConstView whole,
                 std::string_view role, std::size_t* starts, std::size_t size);

/// Refuses slices of an output that overlap.
void check_disjoint(const Slices& slices, std::size_t record_size, int size);

}  // namespace meshard::detail
