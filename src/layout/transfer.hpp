#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layout/boxes.hpp"
#include "layout/distribution.hpp"

namespace meshard::detail {

/// Some of a box's elements, in its row-major order, and the rank that they go to or come from.
struct Stretch {
  /// As a peer: all ranks of the collective.
  static constexpr int kAll = -1;

  int peer = kAll;
  Box box;
  FlatRange range;
  /// For a send of a reduction's result: which of this rank's own terms.
  std::size_t result = 0;
};

/// One rank's part in moving a tensor between two distributions. No stretch is empty.
struct Transfer {
  /// The same on all ranks, down to the axes.
  TransferKind move = TransferKind::local;
  Op op = Op::sum;
  int divisor = 1;
  bool zeroes = false;                   ///< The target, first: it holds a sum's other terms.
  std::vector<std::string> reduce_axes;  ///< Of the source's mesh.
  std::vector<std::string> move_axes;    ///< The same. None if the meshes differ.

  std::optional<Box> kept;        ///< From the source to the target, on this rank.
  std::vector<Stretch> terms;     ///< Of the source, for the rank that adds them up.
  std::vector<Stretch> sends;     ///< At most one for each peer.
  std::vector<Stretch> receives;  ///< The same.

  /// Elements to and from other ranks, if each went straight.
  std::int64_t sent = 0;
  std::int64_t received = 0;
  /// How many of those are terms.
  std::int64_t terms_sent = 0;
  std::int64_t terms_received = 0;
};

/// For distributions of one shape. Its cost is linear in the number of ranks.
Transfer plan_transfer(Distribution from, Distribution to, int rank);

}  // namespace meshard::detail
