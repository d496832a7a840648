#pragma once

#include <vector>

#include "layout/transfer.hpp"

namespace meshard::detail {

/// The source or the target of an exchange, with the axes that do not cut it sorted by their use.
struct Party {
  const Distribution& distribution;
  /// A source's terms are reduced. Of a target's, one gets each element, and the others zero.
  std::vector<int> term_axes;
  std::vector<int> copy_axes;
  /// This rank's position along the axes that are left, which the exchange does not cross.
  int base = 0;
};

/// Fills in the rank's stretches and counts, by intersecting the two parties' boxes.
void plan_exchange(const Party& source, const Party& target, int rank, Transfer& plan);

}  // namespace meshard::detail
