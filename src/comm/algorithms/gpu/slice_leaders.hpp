#pragma once

#include <cstddef>
#include <vector>

#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Assigns the work of a collective across nodes. Member s owns slice s of the data. On each node,
/// one member is the leader of that slice: it adds up the node's terms of the slice and sends the
/// sum to the owner, or receives the slice from the owner. On the owner's node, the owner is the
/// leader.
///
/// With members {0, 1} on one node and {2, 3} on another, members 0 and 2 lead slices 0 and 2, and
/// members 1 and 3 lead slices 1 and 3.
///
/// It does not change after construction, so any thread may read it.
class SliceLeaders {
 public:
  explicit SliceLeaders(const Members& members);

  [[nodiscard]] int leader(int node, int slice) const;

  /// The slices that this rank leads.
  [[nodiscard]] const std::vector<int>& led_slices() const {
    return slices_led_by[members_.local_index];
  }

  /// All slices, node by node. Messages between two members go in this order.
  std::vector<int> slices;
  /// For each member of this node, by its index on the node: the slices that it leads.
  std::vector<std::vector<int>> slices_led_by;

  /// The most slices that any member leads, and the most terms that any member receives for its
  /// slices.
  std::size_t most_led = 0;
  std::size_t most_terms = 0;

  /// Whether all nodes have the same number of members. A member then leads the slices of its rail:
  /// the members that have the same index on their nodes.
  bool even = true;

 private:
  const Members& members_;
  std::vector<std::size_t> place_;  ///< By slice: its index in `slices`.
};

}  // namespace meshard::detail
