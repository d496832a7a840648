#pragma once

#include <cstddef>
#include <vector>

#include "comm/members.hpp"

namespace meshard::detail {

/// Who adds what in an ordered reduction. Slice s of the result is member s's. On each node, one
/// member carries it: adds that node's terms, and sends the partial sum to its owner.
class Routes {
 public:
  explicit Routes(const Members& members);

  [[nodiscard]] int carrier(int node, int slice) const;

  /// All slices, node by node. Messages between two members go in this order.
  std::vector<int> slices;
  /// Those of them that this rank carries.
  std::vector<int> carried;

  /// The most that any member carries, and the most terms that any receives for them.
  std::size_t most_carried = 0;
  std::size_t most_terms = 0;

  /// Whether all nodes have as many members. Then a member carries the slices of those that have
  /// its place on their nodes: its rail.
  bool even = true;

 private:
  const Members& members_;
  std::vector<std::size_t> place_;  ///< By slice: its index in `slices`.
};

}  // namespace meshard::detail
