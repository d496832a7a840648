#pragma once

#include <cstddef>
#include <vector>

#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Who does what in a collective across nodes. Slice s of the data is member s's. On each node, one
/// member carries it: adds that node's terms for its owner, or takes the owner's data in.
class SliceLeaders {
 public:
  explicit SliceLeaders(const Members& members);

  [[nodiscard]] int leader(int node, int slice) const;

  /// By this rank.
  [[nodiscard]] const std::vector<int>& led_slices() const {
    return slices_led_by[members_.neighbour_index];
  }

  /// All slices, node by node. Messages between two members go in this order.
  std::vector<int> slices;
  /// By neighbour: those of them that it carries.
  std::vector<std::vector<int>> slices_led_by;

  /// The most that any member carries, and the most terms that any receives for them.
  std::size_t most_led = 0;
  std::size_t most_terms = 0;

  /// Whether all nodes have as many members. Then a member carries the slices of those that have
  /// its place on their nodes: its rail.
  bool even = true;

 private:
  const Members& members_;
  std::vector<std::size_t> place_;  ///< By slice: its index in `slices`.
};

}  // namespace meshard::detail
