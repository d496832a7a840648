#pragma once

#include <cstddef>

#include "comm/descriptors/members.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

/// The sizes of the messages and of the staging memory of a group across nodes. All members work
/// out the same values.
struct NetworkPlan {
  /// The Pipeline's rows for one node that can be in use at once: two in each of seven steps.
  static constexpr std::size_t kRowsInAWindow = 14;
  /// The messages that Pairwise has in flight in each direction.
  static constexpr std::size_t kPairwiseMessages = 8;

  NetworkPlan(const Members& members, std::size_t chunk_bytes, bool has_fast_network);

  MessageSizes messages;
  std::size_t fewest_on_a_node;
  std::size_t most_on_a_node;
  /// The most that one node sends to another in a step of the Pipeline.
  std::size_t longest_row;
  /// A node's memory for the Pipeline: shared among its members, or private to its only one.
  std::size_t window_bytes;
  /// A staged message of Pairwise.
  std::size_t cell_bytes;
  /// The most data in a message of the PairExchange, or else of the LeaderExchange.
  std::size_t first_step_bytes;
};

}  // namespace meshard::detail
